# shellcheck shell=bash
# ./run dist all, and the tests of the other platforms. See docs/platforms.md.

CROSS_PLATFORMS=(linux-aarch64 windows-x86_64 macos-aarch64 macos-x86_64)

# `./run test` builds for Linux on Arm, and checks the types for the others.
TYPE_CHECKED=(windows-x86_64 macos-aarch64 macos-x86_64 android-aarch64)

# Plain NEON, and a server's core.
ARM_CORES=(cortex-a53 neoverse-n1)

# For the dev profile, where compiling takes longer than the emulated tests. The CPU's kernels keep their own level.
unoptimised() { CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_INCREMENTAL=0 "$@"; }

# build_platform PLATFORM dev|release: leaves the library in build/natives and the command in build/dist.
build_platform() {
    local built=$TARGET/${TRIPLES[$1]}/${2/dev/debug} library=libferrocaffe_jni.so command=ferrocaffe features
    local flags=(--profile "$2" --package ferrocaffe-jni --package ferrocaffe-cli)
    case $1 in
    windows-*) library=ferrocaffe_jni.dll command=ferrocaffe.exe ;;
    macos-*) library=libferrocaffe_jni.dylib ;;
    esac
    read -ra features < <(features_of "$1")
    if [[ $1 == linux-x86_64 ]]; then
        built=$TARGET/${2/dev/debug}
        cargo build --quiet "${flags[@]}" || return
    else
        unoptimised cross_cargo "$1" build --quiet "${flags[@]}" "${features[@]}" || return
    fi
    install -D "$built/$library" "build/natives/$1/$library" && install -D "$built/$command" "build/dist/$1/$command"
}

# build_all dev|release
build_all() {
    local platform
    rm -rf build/natives
    for platform in linux-x86_64 "${CROSS_PLATFORMS[@]}"; do
        say "Building for $platform"
        build_platform "$platform" "$1" || return
    done
    say "Building for android-aarch64"
    unoptimised build_android "$1"
}

build_dist_all() {
    local profile=${FERROCAFFE_CARGO_PROFILE:-release}
    [[ $profile == dev || $profile == release ]] || die "FERROCAFFE_CARGO_PROFILE is dev or release, not $profile."
    use_old_glibc
    build_all "$profile"
    if [[ $profile == release ]]; then check_portable; fi
    check_links
    check_android
    run_gradle --quiet "-Pnatives=$PWD/build/natives" "-PcargoProfile=$profile" dist sparkDist androidDist
    finish_dist build/dist/linux-x86_64/ferrocaffe
}

# What the files need of the systems that load them.
check_links() {
    local tools
    tools=$(install_once lief-1 pip_install lief==1.0.0) || return
    check_glibc build/natives/linux-aarch64/* build/dist/linux-aarch64/* &&
        "$tools/bin/python" scripts/check_links.py build/natives/linux-aarch64/libferrocaffe_jni.so \
            build/natives/{windows,macos}-*/* build/dist/{windows,macos}-*/*
}

# Tests

# cross_test PLATFORM TARGET ARGUMENTS...: CUDA's crate has a target called `kernels` too.
cross_test() {
    unoptimised cross_cargo "$1" test --quiet --workspace --exclude ferrocaffe-cuda --test "$2" -- "${@:3}"
}

# conformance_on PLATFORM [START_OF_NAMES]: the cases that compute, on the CPU's own kernels.
conformance_on() {
    cross_test "$1" suite "conformance::${2:-}" --skip=::{reference,fused,avx2,portable,parted,gpu,structure}
}

type_check() {
    local features packages=(--package ferrocaffe-jni)
    read -ra features < <(features_of "$1")
    [[ $1 == android-* ]] || packages+=(--package ferrocaffe-cli)
    unoptimised cross_cargo "$1" check --quiet "${packages[@]}" "${features[@]}"
}

# Cargo locks its folder, so the part that `./run test` has compiles in one of its own.
apart() { CARGO_TARGET_DIR=$TARGET/platforms "$@"; }

# Compiles that part whenever the other tests leave a core idle. What fails here fails again in its step.
prepare_platforms() {
    local platform
    (
        renice -n 19 -p "$BASHPID"
        set +e
        use_qemu && apart cross_test linux-aarch64 suite --list
        for platform in "${TYPE_CHECKED[@]}"; do apart type_check "$platform"; done
    ) &>/dev/null &
}

test_platforms_quickly() {
    local platform
    # Building a standard library keeps only one core busy.
    for platform in "${TYPE_CHECKED[@]}"; do rust_sysroot check "${TRIPLES[$platform]}" >/dev/null & done
    wait
    for platform in "${TYPE_CHECKED[@]}"; do step "types on $platform" count_nothing apart type_check "$platform"; done
    if use_qemu; then
        QEMU_CPU=cortex-a53 step "convolutions on Arm" count_rust apart conformance_on linux-aarch64 layers::conv
    elif [[ ${CI:-} == true ]]; then
        step "qemu-user is missing" count_nothing false
    else
        say "qemu-user is missing (Debian's apt-get would install it), so the cases on Arm are skipped"
        skipped=$((skipped + 1))
    fi
    step "building for Arm" count_nothing apart unoptimised cross_cargo linux-aarch64 build --quiet --workspace \
        --exclude ferrocaffe-python
}

check_jar() {
    "$1" -cp "build/platform-check/*" org.ferrocaffe.platformcheck.Main . "${FERROCAFFE_SHARED:-../shared}"
}

# Emulated and unoptimised, the reference would take an hour.
neon_kernels() {
    FERROCAFFE_TEST_SEEDS=${FERROCAFFE_TEST_SEEDS:-8} unoptimised cross_cargo linux-aarch64 test --quiet --workspace \
        --exclude ferrocaffe-cuda --config profile.dev.package.ferrocaffe-engine.opt-level=1 --test kernels -- neon
}

test_on_arm() {
    local core
    use_qemu || die "qemu-user cannot be installed. That needs Debian's apt-get."
    for core in "${ARM_CORES[@]}"; do
        QEMU_CPU=$core step "conformance on $core" count_rust conformance_on linux-aarch64
        QEMU_CPU=$core step "kernels on $core" count_rust neon_kernels
    done
    QEMU_CPU=neoverse-n1 step "the JAR on Arm" count_junit check_jar arm_java
}

# Wine makes Ctrl-C of SIGINT.
check_ctrl_c() (
    local wine folder command=$PWD/build/dist/windows-x86_64/ferrocaffe.exe
    wine=$(wine_program) && folder=$(mktemp -d) || exit
    trap 'rm -rf "$folder"' EXIT
    cp -r tests/data/exchange/. "$folder" && cd "$folder" || exit
    "$wine" "$command" train -solver endless.prototxt 2>log &
    until grep --quiet --no-messages 'lr = ' log || ! kill -0 $!; do sleep 0.2; done
    if kill -INT $! && wait $! && grep --quiet 'stopped early' log && ls ./*.solverstate; then exit; fi
    tail log
    exit 1
)

install_windows_nvrtc() {
    pip_install --no-deps --only-binary :all: --platform win_amd64 --target "$1/package" 'nvidia-cuda-nvrtc==13.0.*' "$1"
}

signals_on_windows() {
    local folder
    folder=$(install_once nvrtc-13.0-windows install_windows_nvrtc) || return
    FERROCAFFE_CUDA_PATH=Z:$folder/package unoptimised cross_cargo windows-x86_64 test --quiet --package ferrocaffe-cuda \
        --test signals
}

test_on_windows() {
    use_wine || die "Wine cannot be installed. That needs Debian's apt-get."
    step "conformance on Windows" count_rust conformance_on windows-x86_64
    FERROCAFFE_TEST_SEEDS=${FERROCAFFE_TEST_SEEDS:-40} \
        step "kernels on Windows" count_rust cross_test windows-x86_64 kernels --skip=portable::
    # Limits of time mean nothing in an unoptimised build.
    step "files on Windows" count_rust cross_test windows-x86_64 formats files:: hdf5:: weights:: \
        --skip={mutated,linear_time}
    # Unlike NTFS, Wine 8 replaces no file that a reader has open, and a LevelDB's writer must.
    step "databases on Windows" count_rust cross_test windows-x86_64 data appending:: databases:: lists:: \
        --skip={mutated,busy_writer}
    step "commands on Windows" count_rust cross_test windows-x86_64 commands
    step "Ctrl-C on Windows" count_nothing check_ctrl_c
    step "Ctrl-C while NVRTC compiles" count_rust signals_on_windows
    step "the JAR on Windows" count_junit check_jar windows_java
}

# ferrocaffe_on PLATFORM ARGUMENTS...: the command in $checkout's build/dist.
ferrocaffe_on() {
    case $1 in
    linux-aarch64) on_arm "$checkout/build/dist/$1/ferrocaffe" "${@:2}" ;;
    windows-x86_64) on_windows "$checkout/build/dist/$1/ferrocaffe.exe" "${@:2}" ;;
    *) "$checkout/build/dist/$1/ferrocaffe" "${@:2}" ;;
    esac
}

last_loss() { ferrocaffe_on "$1" train "${@:2}" 2>&1 | sed -n 's/.*Iteration 8, loss = //p'; }

# exchange WRITER READER...: one platform makes each kind of database and of snapshot. The others must resume from
# those, and reach its loss.
exchange() (
    local checkout=$PWD folder backend reader expected found
    folder=$(mktemp -d) || exit
    trap 'rm -rf "$folder"' EXIT
    cp -r tests/data/exchange/. tests/data/photos/kinds "$folder" && cd "$folder" || exit
    for backend in lmdb leveldb; do
        ferrocaffe_on "$1" convert_imageset -minloglevel 1 -backend $backend -resize_height 8 -resize_width 8 \
            kinds/ list.txt "$backend 数据" && expected=$(last_loss "$1" -solver $backend.prototxt) || exit
        for reader in "${@:2}"; do
            found=$(last_loss "$reader" -solver $backend.prototxt -snapshot ${backend}_iter_4.solverstate*) || exit
            echo "$backend from $1 on $reader: loss $found for $expected"
            awk -v a="$found" -v b="$expected" 'BEGIN { exit !(b > 0 && (a - b) ^ 2 < (1e-4 * b) ^ 2) }' || exit
        done
    done
)

test_platforms() {
    step "building" count_nothing build_all dev
    step "links" count_nothing check_links
    step "Android's library" count_nothing check_android
    step "packing" count_nothing run_gradle --quiet "-Pnatives=$PWD/build/natives" -PcargoProfile=dev platformCheck
    step microkernels count_nothing check_microkernels
    test_on_arm
    test_on_windows
    step "files from Linux" count_nothing exchange linux-x86_64 linux-aarch64 windows-x86_64
    step "files from Arm" count_nothing exchange linux-aarch64 linux-x86_64 windows-x86_64
    step "files from Windows" count_nothing exchange windows-x86_64 linux-x86_64 linux-aarch64
}
