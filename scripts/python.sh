# shellcheck shell=bash
# The Python distribution: its tests, its wheel and its benchmark. See docs/python.md.

PYTHON_CONSUMER_ITERATIONS=200

python_tools() { install_once python-tests-1 pip_install 'numpy>=1.21' 'protobuf>=4.21' 'pytest>=8,<10'; }

# stage_python debug|release: lays out the packages in build/python as a wheel does, around a module that is built.
stage_python() {
    rm -rf build/python && mkdir -p build/python && cp -r python/caffe python/ferrocaffe build/python &&
        cp "$TARGET/$1/libferrocaffe_python.so" build/python/ferrocaffe/_native.abi3.so
}

python_tests() {
    local tools
    tools=$(python_tools) && cargo build --quiet --workspace && stage_python debug || return
    PYTHONPATH=$PWD/build/python:$PWD/python/tests "$tools/bin/python" -m pytest -q -rs -p no:cacheprovider python/tests/pycaffe
}

count_pytest() {
    awk '/^[0-9]+ [a-z]+.* in [0-9.]+s/ { for (i = 2; i <= NF; i++) { kind = $i; sub(/s?,?$/, "", kind); n[kind] += $(i - 1) } }
        END { print n["passed"] + 0, n["failed"] + n["error"], n["skipped"] + 0 }'
}

# Prints each symbol that the module needs but no library of the old glibc defined, other than the interpreter's.
unresolved_needs() {
    readelf --dyn-syms --wide "$1" | awk '$5 == "GLOBAL" && $7 == "UND" && $8 !~ /@|^_?Py/ { print $8 }'
}

# build_wheel FOLDER: leaves one wheel there.
build_wheel() {
    local tools tag=linux profile=${FERROCAFFE_CARGO_PROFILE:-release} needs
    local module=$TARGET/${profile/dev/debug}/libferrocaffe_python.so
    tools=$(install_once maturin-1 pip_install 'maturin>=1.9.4,<2') || die "maturin cannot be installed."
    use_old_glibc
    if [[ -n $FERROCAFFE_SYSROOT ]]; then tag=manylinux_${OLDEST_GLIBC/./_}; fi
    rm -f "$1"/*.whl
    "$tools/bin/maturin" build --quiet --profile "$profile" --compatibility "$tag" --out "$1"
    if [[ -z $FERROCAFFE_SYSROOT ]]; then return; fi
    check_glibc "$module"
    needs=$(unresolved_needs "$module")
    [[ -z $needs ]] || die "$module needs more than glibc $OLDEST_GLIBC: ${needs//$'\n'/ }"
}

# python_consumer FOLDER REQUIREMENT DATA: trains LeNet in a new environment, by the script and by the command.
# `step` gives it a subshell.
python_consumer() {
    unset PYTHONPATH
    pip_install "$2" "$1/environment" && cp -r examples/python examples/models "$1" && cd "$1" || return
    environment/bin/ferrocaffe -version &&
        environment/bin/python python/train_lenet.py "$3" lenet.caffemodel "$PYTHON_CONSUMER_ITERATIONS" |
        awk '{ print } /^accuracy / { accuracy = $2 } END { exit !(accuracy > 0.7) }' &&
        (cd run && PYTHONPATH=../python ../environment/bin/ferrocaffe train -solver solver.prototxt -minloglevel 1)
}

run_python_consumers() {
    local data
    data=$(fashion_mnist) || die "Fashion-MNIST cannot be downloaded"
    data=$(realpath "$data")
    consumers=$(mktemp --directory)
    trap 'rm -rf "$consumers"' EXIT

    build_wheel "$consumers"
    step "the wheel" count_one python_consumer "$consumers/wheel" "$consumers"/*.whl "$data"
    # As on a user's machine, but with this checkout's compiled dependencies.
    CARGO_TARGET_DIR=$(realpath "$TARGET") FERROCAFFE_SYSROOT='' \
        MATURIN_PEP517_ARGS="--profile ${FERROCAFFE_CARGO_PROFILE:-release}" \
        step "the git URL of the last commit" count_one python_consumer "$consumers/git" "git+file://$PWD" "$data"
}

run_python_bench() {
    local tools
    tools=$(python_tools) || die "NumPy and protobuf cannot be installed."
    build_dist programs
    cargo build --quiet --release --package ferrocaffe-python
    stage_python release
    use_real_caffe
    PYTHONPATH=$PWD/build/python "$tools/bin/python" bench/driver.py python "$@"
}
