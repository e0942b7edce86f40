#!/usr/bin/env bash
# The `run` script inside the bundle.
set -euo pipefail
caller=$PWD
cd "$(dirname "${BASH_SOURCE[0]}")"

source scripts/common.sh

usage() {
    cat <<'END'
usage: run COMMAND

  test [rust [ARGS] | jvm [ARGS]]   run the Rust tests and the JUnit tests, or one kind; ARGS go to the runner
  demo [DATA_FOLDER [ITERATIONS]]   train LeNet on Fashion-MNIST, whose four .gz files are in the folder
  bench [KIND] [FLAGS]              as ./run bench does; KIND is gpu, opencl, cpu, jobs, accuracy, cifar-scala or jvm
  sanitize [cifar-scala | rust [ARGS]]
                                    run the Scala example and the Rust tests, or one of them, under
                                    compute-sanitizer; SANITIZER_TOOL chooses its tool (memcheck)
  java ARGS                         the bundle's Java, with every JAR on the class path
END
}

PATH=$PWD/jre/bin:$PWD/bin:$PATH
export CLASSPATH="$PWD/lib/*:$PWD/third-party/*"
export FERROCAFFE_TEST_DATA=$PWD/tests/data
export FERROCAFFE_BIN=$PWD/bin/ferrocaffe
# On a host with a GPU, a test that cannot use it fails rather than being skipped.
if [[ -e /dev/nvidiactl ]]; then export FERROCAFFE_REQUIRE_GPU=${FERROCAFFE_REQUIRE_GPU:-1}; fi

# The test executables are run through $runner, if that is set.
rust_tests() {
    local executable
    for executable in rust-tests/*; do
        step "$executable" count_rust "${runner[@]}" "$executable" "$@"
    done
}

jvm_tests() {
    step "JVM tests" count_junit run_java -Xcheck:jni -Dferrocaffe.precision=fp32 \
        org.junit.platform.console.ConsoleLauncher execute \
        --select-package org.ferrocaffe.tests --disable-banner --disable-ansi-colors --details-theme ascii \
        --fail-if-no-tests "$@"
}

runner=()
command=${1:-}
shift || true
case $command in
test)
    [[ ${1:-all} =~ ^(all|rust|jvm)$ ]] || die "test takes rust or jvm, not $1"
    if [[ ${1:-} != jvm ]]; then rust_tests "${@:2}"; fi
    if [[ ${1:-} != rust ]]; then jvm_tests "${@:2}"; fi
    print_totals
    ;;
demo)
    data=${1:-${FERROCAFFE_FASHION_MNIST:-/usr/share/datasets/fashion-mnist}}
    [[ $data == /* ]] || data=$caller/$data
    [[ -d $data ]] || die "$data is not a folder. Name the one with Fashion-MNIST's four .gz files."
    run_demo "$data" lenet.caffemodel "${@:2}"
    ;;
bench)
    case ${1:-} in
    jvm) run_java org.ferrocaffe.bench.TimeBinding ;;
    cifar-scala) run_cifar_scala "${@:2}" ;;
    accuracy) python3 bench/accuracy.py "${@:2}" ;;
    *) python3 bench/driver.py "$@" ;;
    esac
    ;;
sanitize)
    [[ ${1:-all} =~ ^(all|cifar-scala|rust)$ ]] || die "sanitize takes cifar-scala or rust, not $1"
    has compute-sanitizer || PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
    has compute-sanitizer || die "compute-sanitizer is not on the PATH. It comes with the CUDA toolkit."
    # Not every executable uses the GPU.
    runner=(compute-sanitizer --tool "${SANITIZER_TOOL:-memcheck}" --error-exitcode 1 --require-cuda-init no)
    # Racecheck reports hazards within cuDNN's own kernels, and makes some of them fault. They are not ours to mend.
    if [[ ${SANITIZER_TOOL:-} == racecheck ]]; then
        export FERROCAFFE_TEST_OWN_KERNELS=1
        for library in cudnn xmma cutlass cublas nvjet; do runner+=(--kernel-name-exclude "kns=$library"); done
    fi
    export FERROCAFFE_TEST_SEEDS=${FERROCAFFE_TEST_SEEDS:-4}
    if [[ ${1:-} != rust ]]; then
        step "Scala example" count_nothing "${runner[@]}" java org.ferrocaffe.examples.CifarForwardBackward after
    fi
    if [[ ${1:-} != cifar-scala ]]; then rust_tests "${@:2}"; fi
    print_totals
    ;;
java) run_java "$@" ;;
*)
    usage >&2
    exit 2
    ;;
esac
