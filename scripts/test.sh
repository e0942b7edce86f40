# shellcheck shell=bash
# ./run test and ./run lint. Every step runs even if an earlier one fails.

# Prints the project's files that match a pattern, separated by NUL.
sources() {
    find . \( -name target -o -name build -o -name .git -o -name .gradle \) -prune -o -type f \( "$@" \) -print0
}

check_licenses() {
    local deny
    if deny=$(cargo_deny); then
        step licences count_nothing "$deny" --log-level error check licenses
    elif [[ ${CI:-} == true ]]; then
        step "licences: cargo-deny is missing" count_nothing false
    else
        say "cargo-deny is missing (micromamba would install it), so the check of licences is skipped"
        skipped=$((skipped + 1))
    fi
}

# check_workflows SHELLCHECK
check_workflows() {
    local actionlint
    if actionlint=$(find_actionlint); then
        step actionlint count_nothing "$actionlint" -shellcheck "$1" .github/workflows/*.yml
    elif [[ ${CI:-} == true ]]; then
        step "actionlint is missing" count_nothing false
    else
        say "actionlint is missing (micromamba would install it), so the check of the workflow is skipped"
        skipped=$((skipped + 1))
    fi
}

run_linters() {
    local tools shell_scripts python_scripts
    tools=$(linters)/bin || die "the linters cannot be installed. They need python3 with venv (Debian's python3-venv)."
    mapfile -d '' shell_scripts < <(sources -name '*.sh' -o -name run)
    mapfile -d '' python_scripts < <(sources -name '*.py' -o -name '*.pyi')
    step rustfmt count_nothing cargo fmt --all --check
    step shellcheck count_nothing "$tools/shellcheck" --external-sources "${shell_scripts[@]}"
    step ruff count_nothing "$tools/ruff" check --quiet "${python_scripts[@]}"
    step mypy count_nothing "$tools/mypy" --no-error-summary "${python_scripts[@]}"
    step clippy count_nothing cargo clippy --quiet --workspace --all-targets -- -D warnings
    step "without CUDA" count_nothing cargo check --quiet --package ferrocaffe --no-default-features
    RUSTDOCFLAGS="-D warnings" step rustdoc count_nothing \
        cargo doc --quiet --workspace --no-deps --document-private-items --keep-going
    check_licenses
    check_workflows "$tools/shellcheck"
    step Checkstyle count_nothing run_gradle --quiet lint
}

# Built this way, the library shares its compiled crates with the Rust tests.
jvm_tests() {
    cargo build --workspace &&
        run_gradle "-PnativeLibrary=$(realpath "$TARGET")/debug/libferrocaffe_jni.so" --continue test testOnSpark4
}

run_tests() {
    use_nvrtc
    use_real_caffe
    use_onnx_runtime
    use_open_nsfw
    use_java_25
    if FERROCAFFE_FASHION_MNIST=$(fashion_mnist); then
        export FERROCAFFE_FASHION_MNIST
    else
        say "Fashion-MNIST cannot be downloaded, so the demo's tests will be skipped"
    fi
    prepare_platforms
    step "Rust tests" count_rust cargo test --workspace --no-fail-fast
    step "JVM tests" count_junit jvm_tests
    step "Python tests" count_pytest python_tests
}
