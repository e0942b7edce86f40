# shellcheck shell=bash
# The tests of the OpenCL back end, on drivers that need no GPU. See docs/opencl.md.

# What Debian's LLVM needs beyond the C and C++ libraries.
LLVM_NEEDS=(libbsd0 libedit2 libffi8 libicu72 liblzma5 libmd0 libtinfo6 libxml2 libz3-4 zlib1g)
OCLGRIND=(oclgrind liboclgrind-21.10 libclang-cpp14 libllvm14 libclang-common-14-dev libreadline8
    ocl-icd-libopencl1 "${LLVM_NEEDS[@]}")
RUSTICL=(mesa-opencl-icd libclc-15 libclang-common-15-dev libclang-cpp15 libllvm15 libllvmspirvlib15 ocl-icd-libopencl1
    libdrm2 libdrm-amdgpu1 libdrm-nouveau2 libdrm-radeon1 libelf1 libexpat1 libsensors5 libzstd1 "${LLVM_NEEDS[@]}")

# The JVM tests of memory and lifetimes on a GPU. RedeployTest would measure what PoCL keeps of each context.
JVM_GPU_TESTS=(Gpu LentMemory Lifetime Closing Survival)

install_pocl() { conda create "$1" pocl-cpu=7.1 ocl-icd; }

pocl() { has micromamba && install_once pocl-7.1 install_pocl; }

# on_opencl COMMAND...: OpenCL's first device, of whatever kind, is the GPU.
on_opencl() {
    FERROCAFFE_GPU_BACKEND=opencl FERROCAFFE_OPENCL_DEVICES=all FERROCAFFE_REQUIRE_GPU=1 FERROCAFFE_REQUIRE_OPENCL=1 \
        FERROCAFFE_CACHE_DIR=$(realpath "$TARGET")/opencl-cache "$@"
}

# By default PoCL compiles each kernel again for each size of launch, and offers nearly all of the host's memory.
on_pocl() {
    local folder
    folder=$(pocl) || return
    FERROCAFFE_OPENCL_PATH=$folder/lib OCL_ICD_VENDORS=$folder/etc/OpenCL/vendors POCL_WORK_GROUP_SPECIALIZATION=0 \
        POCL_MEMORY_LIMIT=2 POCL_CACHE_DIR=$(realpath "$TARGET")/pocl-cache on_opencl "$@"
}

# Oclgrind reports a bad access or a race, and goes on.
on_oclgrind() {
    local root log status=0
    root=$(install_once oclgrind-21.10 unpack_debian amd64 "${OCLGRIND[@]}") && log=$(mktemp) || return
    LD_LIBRARY_PATH=$root/usr/lib:$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu \
        OCL_ICD_VENDORS=$(find "$root" -name liboclgrind-rt-icd.so) OCLGRIND_DATA_RACES=1 OCLGRIND_UNIFORM_WRITES=1 \
        OCLGRIND_CHECK_API=1 OCLGRIND_LOCAL_MEM_SIZE=49152 on_opencl "$@" 2>"$log" || status=$?
    head -n 60 "$log"
    if grep --quiet -E 'Kernel:|Oclgrind|OCLGRIND' "$log"; then status=1; fi
    rm -f "$log"
    return $status
}

# Rusticl has paths below /usr compiled in, so the command gets mounts of its own, with the packages laid over that.
on_rusticl() {
    local root
    root=$(install_once rusticl unpack_debian amd64 "${RUSTICL[@]}") || return
    # shellcheck disable=SC2016
    OCL_ICD_VENDORS=libRusticlOpenCL.so.1 RUSTICL_ENABLE=llvmpipe LD_LIBRARY_PATH=$root/lib/x86_64-linux-gnu on_opencl \
        unshare --map-root-user --mount sh -c 'mount -t overlay overlay -o "lowerdir=/usr:$0/usr" /usr && exec "$@"' \
        "$root" "$@"
}

# Builds a test target, before a driver's variables can reach the compiler, and prints its path.
test_binary() {
    cargo test --quiet --workspace --no-run --test "$1" --message-format json-render-diagnostics |
        sed -En 's/.*"profile":\{[^}]*"test":true\}.*"executable":"([^"]+)".*/\1/p'
}

# opencl_test DRIVER TARGET ARGUMENTS...
opencl_test() {
    local binary
    binary=$(test_binary "$2") && "$1" "$binary" "${@:3}"
}

jvm_gpu_tests() {
    local name filters=()
    for name in "${JVM_GPU_TESTS[@]}"; do filters+=(--tests "*.${name}Test"); done
    cargo build --quiet --workspace &&
        on_pocl run_gradle "-PnativeLibrary=$(realpath "$TARGET")/debug/libferrocaffe_jni.so" :tests:test "${filters[@]}"
}

# The part of `./run test`.
test_opencl_quickly() {
    if pocl >/dev/null; then
        step "OpenCL: nets on PoCL" count_rust opencl_test on_pocl suite ::gpu --quiet --skip={zoo,fuzz,pyramid}
        step "OpenCL: kernels on PoCL" count_rust opencl_test on_pocl opencl_kernels --skip={tile_{1,2,3,4},unaligned,tuned,compiled}
        step "OpenCL: commands on PoCL" count_rust opencl_test on_pocl commands opencl::
        step "OpenCL: JVM tests on PoCL" count_junit jvm_gpu_tests
    elif [[ ${CI:-} == true ]]; then
        step "PoCL is missing" count_nothing false
    else
        say "PoCL is missing (micromamba would install it), so the tests of OpenCL are skipped"
        skipped=$((skipped + 1))
    fi
}

# The Arm build's cache, with Oclgrind as its driver: PoCL would start a linker, which the kernel cannot under qemu-user.
cache_on_arm() {
    local root qemu zig command=$PWD/build/arm-opencl/ferrocaffe
    root=$(install_once oclgrind-21.10-aarch64 unpack_debian arm64 "${OCLGRIND[@]}" libc6 libgcc-s1 libstdc++6) &&
        qemu=$(qemu) && zig=$(zig_tools) && mkdir -p "${command%/*}" || return
    unoptimised cross_cargo linux-aarch64 build --quiet --package ferrocaffe-cli || return
    cat >"$command" <<END && chmod +x "$command" || return
#!/bin/sh
export STAND_IN_OPENCL=libOpenCL.so.1 OCL_ICD_VENDORS=$(find "$root" -name liboclgrind-rt-icd.so)
exec $qemu/qemu-aarch64 -L $root $(realpath "$TARGET")/${TRIPLES[linux-aarch64]}/debug/ferrocaffe "\$@"
END
    FERROCAFFE_BIN=$command STAND_IN_CC=$zig/linux-aarch64-cc \
        opencl_test on_pocl commands opencl:: --skip={doctor,failure,cpu_device,without_settings}
}

test_opencl() {
    pocl >/dev/null || die "PoCL cannot be installed. That needs micromamba."
    step "every kernel on PoCL" count_rust opencl_test on_pocl opencl_kernels
    step "slow nets on PoCL" count_rust opencl_test on_pocl suite pyramid::gpu
    FERROCAFFE_TEST_SEEDS=${FERROCAFFE_TEST_SEEDS:-2} \
        step "kernels under Oclgrind" count_rust opencl_test on_oclgrind opencl_kernels --test-threads 1
    step "kernels on rusticl" count_rust opencl_test on_rusticl opencl_kernels
    step "nets on rusticl" count_rust opencl_test on_rusticl suite ::gpu --quiet --skip={zoo,fuzz,pyramid}
    step "the cache on Arm" count_rust cache_on_arm
}
