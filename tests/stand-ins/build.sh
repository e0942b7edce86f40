#!/usr/bin/env bash
# Builds stand-ins for NVIDIA's libraries into the folder $1. They keep memory and count cards, but compute nothing.
#
#   driver/, lacking/   libcuda; the second has no cuGraphLaunch
#   stub/, linked/      the toolkit's stub of it; the second also under the driver's name
#   cuda12/, cuda13/    cuDNN, cuBLASLt and NVRTC
#   nccl/               NCCL, for two ranks in one process
#
# They obey these variables:
#
#   STAND_IN         the fault to play, as named in the sources
#   STAND_IN_CUDA    the driver's CUDA version, 13000 unless set
#   STAND_IN_CARD    the cards' compute capability, 90 unless set
#   STAND_IN_CUDNN   cuDNN's version, 91900 unless set
#   STAND_IN_NCCL    NCCL's version, 21901 unless set
#   STAND_IN_HANDLE_MIB  what a handle of greedy_cudnn takes, 100 unless set
#   STAND_IN_LOG     a file that gets a line for each event, such as a card touched or a kernel compiled
set -euo pipefail
out=$(realpath "$1")
cd "$(dirname "${BASH_SOURCE[0]}")"
mkdir -p "$out"/{driver,lacking,stub,linked,cuda12,cuda13,nccl}

# Prints a function that succeeds for each name in the backend's sources. The stand-in's own definition wins.
stubs() {
    grep --recursive --no-filename --only-matching --extended-regexp "\\b$1[A-Z]\\w+\\b" ../../rust/cuda/src |
        sort --unique | sed 's/.*/__attribute__((weak)) int &(void) { return 0; }/'
}

# Links the C on standard input, with further sources and options, as the library $1.
library() {
    cc -shared -fPIC -Wall -Werror "-Wl,-soname,${1##*/}" -o "$out/$1" "${@:2}" -x c - -ldl
}

stubs cu | library driver/libcuda.so.1 driver.c
stubs cu | grep --invert-match --word-regexp cuGraphLaunch | library lacking/libcuda.so.1 driver.c
# Containers get the driver under that name alone.
rm --force "$out"/{driver,lacking}/libcuda.so
stubs cu | sed 's/return 0/return 34/' | library linked/libcuda.so.1
for folder in stub linked; do cp "$out/linked/libcuda.so.1" "$out/$folder/libcuda.so"; done
stubs nccl | library nccl/libnccl.so.2 nccl.c -pthread

for major in 12 13; do
    stubs nvrtc | library "cuda$major/libnvrtc.so.$major" nvrtc.c "-DMAJOR=$major"
    stubs cublasLt | library "cuda$major/libcublasLt.so.$major" cublas.c "-DMAJOR=$major"
    stubs cudnn | library "cuda$major/libcudnn.so.9" cudnn.c "-DMAJOR=$major" "-Wl,--enable-new-dtags,-rpath,\$ORIGIN"
    for member in graph engines_precompiled engines_runtime_compiled heuristic; do
        # As with the real ones, the builds differ in size.
        echo "const char build[$major << 12] = {$major}; long cudnnGetVersion(void) { return 91900; }" |
            library "cuda$major/libcudnn_$member.so.9"
    done
done
