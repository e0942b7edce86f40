name: toolchains
description: Installs Rust, a JDK and Gradle

runs:
  using: composite
  steps:
    - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile default
      shell: bash
    - uses: actions/setup-java@v4
      with:
        distribution: temurin
        java-version: 17
    - uses: gradle/actions/setup-gradle@v4
      with:
        gradle-version: 9.3.1
