# shellcheck shell=bash
# Judges the assembly of the NEON microkernels; see microkernels.py.

LLVM_VERSION=22.1.2

install_llvm() { conda create "$1" "llvm-tools=$LLVM_VERSION"; }

# Prints the folder of llvm-mca. Other versions model the cores otherwise.
llvm_tools() {
    local folder=/usr/lib/llvm-${LLVM_VERSION%%.*}
    if [[ ! -x $folder/bin/llvm-mca ]]; then
        has micromamba && folder=$(install_once "llvm-$LLVM_VERSION" install_llvm) || return
    fi
    echo "$folder/bin"
}

# Only rust/cpu is optimised, as for a release. Its symbols are of the kind that names a tile's size.
check_microkernels() {
    local llvm folder=$TARGET/microkernels
    local assembly=$folder/aarch64-unknown-linux-gnu/release/deps/ferrocaffe_cpu
    llvm=$(llvm_tools) || die "llvm-mca is missing: install micromamba, or Debian's llvm-${LLVM_VERSION%%.*}."
    # Without its library cargo compiles the crate again, so no assembly is stale.
    rm -f "$assembly"-*.s "${assembly%/*}"/libferrocaffe_cpu-*
    cross_cargo linux-aarch64 rustc --quiet --release --package ferrocaffe-cpu --lib --target-dir "$folder" \
        --config profile.release.opt-level=0 --config profile.release.package.ferrocaffe-cpu.opt-level=3 \
        -- --emit asm -C codegen-units=16 -C symbol-mangling-version=v0 &&
        python3 scripts/microkernels.py "$@" "$llvm" "$assembly"-*.s
}
