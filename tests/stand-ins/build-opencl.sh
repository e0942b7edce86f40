#!/usr/bin/env bash
# Builds opencl.c into the folder $1, with the compiler in STAND_IN_CC if that is set.
set -euo pipefail
out=$(realpath "$1")
cd "$(dirname "${BASH_SOURCE[0]}")"
functions=$(grep --recursive --no-filename --only-matching --extended-regexp '\bcl[A-Z]\w+\b' ../../rust/opencl/src |
    sort --unique | sed 's/.*/FORWARD(&)/' | tr '\n' ' ')
"${STAND_IN_CC:-cc}" -shared -fPIC -Wall -Werror -D_GNU_SOURCE "-DFUNCTIONS=$functions" -o "$out/libOpenCL.so" opencl.c -ldl
