#!/bin/sh
# Spark's discovery script for GPUs: prints the indices of the cards that this process may use.
set -eu

backend=${FERROCAFFE_GPU_BACKEND:-auto}
if [ "$backend" = auto ] && ! command -v nvidia-smi >/dev/null && command -v clinfo >/dev/null; then backend=opencl; fi

if [ "$backend" = opencl ]; then
    devices=$(clinfo --raw) || { echo "find-gpus.sh: clinfo is missing or has failed" >&2 && exit 1; }
    count=$(echo "$devices" | awk -v wanted="${FERROCAFFE_OPENCL_DEVICES:-gpu}" \
        '$2 == "CL_DEVICE_TYPE" && (wanted == "all" || /TYPE_GPU/ && !/TYPE_CPU/) { n++ } END { print n + 0 }')
elif [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    # CUDA numbers the listed cards from 0, and stops at the first entry that names none.
    count=$(echo "$CUDA_VISIBLE_DEVICES" | tr , '\n' | awk '!/^ *([0-9]|GPU-|MIG-)/ { exit } { n++ } END { print n + 0 }')
elif cards=$(nvidia-smi --query-gpu=index --format=csv,noheader); then
    count=$(echo "$cards" | grep -c '^[0-9]' || true)
else
    echo "find-gpus.sh: nvidia-smi is missing or has failed: $cards" >&2
    exit 1
fi
printf '{"name": "gpu", "addresses": [%s]}\n' "$(seq -f '"%g"' -s ', ' 0 $((count - 1)))"
