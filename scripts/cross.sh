# shellcheck shell=bash
# Compiles for the other platforms, on Linux x86-64. Zig is the C compiler and the linker, and needs no SDK.

declare -gA TRIPLES=(
    [linux-x86_64]=x86_64-unknown-linux-gnu
    [linux-aarch64]=aarch64-unknown-linux-gnu
    [windows-x86_64]=x86_64-pc-windows-gnullvm
    [macos-aarch64]=aarch64-apple-darwin
    [macos-x86_64]=x86_64-apple-darwin
    [android-aarch64]=aarch64-linux-android
)

# Zig's names, with the oldest system that the result runs on.
declare -gA ZIG_TARGETS=(
    [linux-aarch64]=aarch64-linux-gnu.$OLDEST_GLIBC
    [windows-x86_64]=x86_64-windows-gnu
    [macos-aarch64]=aarch64-macos.11.0-none
    [macos-x86_64]=x86_64-macos.11.0-none
)

# Rust's standard library

rust_version() { rustc --version | cut -d ' ' -f 2; }

install_rust_source() { conda create "$1" --no-deps "rust-src=$(rust_version)"; }

# install_std build|check TRIPLE FOLDER: makes a sysroot. One for `check` lacks machine code and the test crate.
install_std() (
    local source crates=std,panic_abort,test
    if [[ $1 == check ]]; then
        crates=std,panic_abort
        export RUSTFLAGS="-Zno-codegen -Copt-level=0"
    fi
    source=$(install_once "rust-src-$(rust_version)" install_rust_source) || exit
    mkdir -p "$3/project/src" "$3/lib/rustlib/$2/lib" && cd "$3/project" || exit
    printf '[package]\nname = "empty"\nedition = "2024"\n[workspace]\n' >Cargo.toml && touch src/lib.rs || exit
    RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$source/lib/rustlib/src/rust/library \
        cargo build --quiet --release -Zbuild-std=$crates --target "$2" --target-dir target || exit
    mv "target/$2/release/deps/"*.rlib "$3/lib/rustlib/$2/lib" && rm -rf "$3/project"
)

# rust_sysroot build|check TRIPLE: prints a sysroot with the standard library, which is rustup's if that has the target.
rust_sysroot() {
    local name
    name=rust-std-$(rust_version)-$2
    if [[ -d $(rustc --print target-libdir --target "$2") ]]; then
        rustc --print sysroot
    elif ! has micromamba; then
        rustup target add "$2" >&2 && rustc --print sysroot
    elif [[ $1 == check && ! -e $TOOLS/$name/.complete ]]; then
        install_once "$name-check" install_std check "$2"
    else
        install_once "$name" install_std build "$2"
    fi
}

# Zig

# cargo-zigbuild translates the flags that rustc and the `cc` crate give to a C compiler.
install_zig() {
    local platform
    pip_install ziglang==0.15.2 cargo-zigbuild==0.24.1 "$1" || return
    ln -s "$1"/lib/python*/site-packages/ziglang/zig "$1/bin/zig" || return
    zig_script "$1" ar "ar --" || return
    for platform in "${!ZIG_TARGETS[@]}"; do
        zig_script "$1" "$platform-cc" "cc -- -target ${ZIG_TARGETS[$platform]}" || return
    done
}

# zig_script FOLDER NAME ARGUMENTS: Zig heeds a DLL's list of exports only as an input file, not as a linker's option.
zig_script() {
    cat >"$1/$2" <<END && chmod +x "$1/$2"
#!/bin/bash
words=()
for word; do
    if [[ \$word == -Wl,*.def ]]; then word=\${word#-Wl,}; fi
    words+=("\$word")
done
CARGO_ZIGBUILD_ZIG_PATH="\${0%/*}/bin/zig" exec "\${0%/*}/bin/cargo-zigbuild" zig $3 "\${words[@]}"
END
}

zig_tools() { install_once zig-0.15.2 install_zig; }

# cross_cargo PLATFORM COMMAND ARGUMENTS...: Cargo for a platform. The results are in $TARGET/TRIPLE.
cross_cargo() (
    local platform=$1 triple=${TRIPLES[$1]} need=build sysroot zig
    local lower=${triple//-/_}
    local prefix=CARGO_TARGET_${lower^^}
    local flags=${prefix}_RUSTFLAGS
    if [[ $2 == check || $2 == clippy ]]; then need=check; fi
    sysroot=$(rust_sysroot "$need" "$triple") || die "Rust's standard library for $triple cannot be installed."
    export "$flags=--sysroot=$sysroot ${!flags:-}"
    if [[ -v ZIG_TARGETS[$platform] ]]; then
        zig=$(zig_tools) || die "Zig cannot be installed. It needs python3 with venv (Debian's python3-venv)."
        export "${prefix}_LINKER=$zig/$platform-cc" "CC_$lower=$zig/$platform-cc" "AR_$lower=$zig/ar"
    fi
    cargo "$2" --target "$triple" "${@:3}"
)

# Prints Cargo's flags for the features that a platform has.
features_of() {
    case $1 in
    macos-*) echo --no-default-features --features=lmdb,opencl ;;
    android-*) echo --no-default-features --features=opencl ;;
    esac
}
