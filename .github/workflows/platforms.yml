# Tests on a real machine of each kind, and makes a draft release of a tag.
name: platforms

on:
  push:
    branches: [main]
    tags: ['v*']
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  RUSTUP_TOOLCHAIN: 1.95.0
  # Other people's models are not in the repository. With CI=true their tests would fail rather than be skipped.
  CI: 'false'

defaults:
  run:
    shell: bash

jobs:
  test:
    name: ./run ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        command: [test, test platforms]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchains
      - uses: mamba-org/setup-micromamba@v2
      - run: ./run ${{ matrix.command }}

  # The runner has an NDK, and names it in ANDROID_NDK_HOME.
  dist:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchains
      - uses: mamba-org/setup-micromamba@v2
      - run: test -d "$ANDROID_NDK_HOME" && ./run dist all
      # An artifact keeps no permissions, and an archive does.
      - run: tar --create --gzip --file dist.tar.gz build/dist build/natives
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist.tar.gz

  machines:
    name: ${{ matrix.platform }}
    needs: dist
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - {platform: linux-x86_64, runner: ubuntu-24.04}
          - {platform: linux-aarch64, runner: ubuntu-24.04-arm}
          - {platform: windows-x86_64, runner: windows-2025}
          - {platform: macos-aarch64, runner: macos-15}
          - {platform: macos-x86_64, runner: macos-15-intel}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchains
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: tar --extract --gzip --file dist.tar.gz
      - name: The released command
        run: build/dist/${{ matrix.platform }}/ferrocaffe doctor
      - name: The released library, from Java
        if: ${{ !cancelled() }}
        run: gradle --project-dir java -Pnatives=build/natives --continue :platform-check:test :tests:portableTest
      - name: The Rust tests, built here
        if: ${{ !cancelled() }}
        run: cargo test --workspace --no-fail-fast

  release:
    if: github.ref_type == 'tag'
    needs: [test, machines]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - name: Assemble
        run: |
          tar --extract --gzip --file dist.tar.gz
          mkdir release
          cp build/dist/{lib,spark}/ferrocaffe-*.jar --update --target-directory release
          cp build/dist/platforms/*.jar build/dist/android/*.aar release
          for platform in linux-x86_64 linux-aarch64 macos-aarch64 macos-x86_64; do
            tar --create --gzip --file "release/ferrocaffe-$platform.tar.gz" --directory build/dist "$platform" licenses
          done
          (cd build/dist && zip --recurse-paths ../../release/ferrocaffe-windows-x86_64.zip windows-x86_64 licenses)
          (cd release && sha256sum -- * >../SHA256SUMS)
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft release/* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
