# shellcheck shell=bash
# Shared by ./run and by the script inside the bundle.

passed=0 failed=0 skipped=0
failed_steps=()

say() { printf '== %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

has() { command -v "$1" >/dev/null; }

run_java() {
    local flags=("-Djava.util.logging.SimpleFormatter.format=%4\$s: %5\$s%6\$s%n")
    # From Java 24 on, loading a native library without this flag prints a warning.
    if (($(java_major) >= 22)); then flags+=(--enable-native-access=ALL-UNNAMED); fi
    java "${flags[@]}" "$@"
}

java_major() { java -version 2>&1 | sed -En 's/.* version "(1\.)?([0-9]+).*/\2/p'; }

run_demo() { run_java org.ferrocaffe.examples.TrainLeNet "$@"; }

# Each way of choosing the GPU needs a JVM of its own.
run_cifar_scala() {
    local when
    (($#)) || set -- before after thread
    for when in "$@"; do
        run_java org.ferrocaffe.examples.CifarForwardBackward "$when"
    done
}

# step NAME COUNTER COMMAND...: runs the command and adds the tests that COUNTER finds in its output to the totals.
# A command that fails without reporting a failed test, such as a linter or a crash, counts as one failure.
step() {
    local name=$1 counter=$2 log status=0 ok bad ignored
    shift 2
    say "$name"
    log=$(mktemp)
    "$@" 2>&1 | tee "$log" || status=$?
    read -r ok bad ignored < <("$counter" <"$log")
    rm -f "$log"
    if ((status != 0 && bad == 0)); then bad=1; fi
    if ((bad > 0)); then failed_steps+=("$name"); fi
    passed=$((passed + ok)) failed=$((failed + bad)) skipped=$((skipped + ignored))
}

count_nothing() { echo 0 0 0; }

count_rust() {
    awk '/^test result: / { ok += $4; bad += $6; ignored += $8 } END { print ok + 0, bad + 0, ignored + 0 }'
}

# Reads the totals of Gradle or of JUnit's console. A warning of -Xcheck:jni fails no test, so it is counted here.
count_junit() {
    awk '/^JUnit: / { ok += $2; bad += $4; ignored += $6 }
        /^\[.* tests successful/ { ok += $2 }
        /^\[.* (tests|containers) failed/ { bad += $2 }
        /^\[.* tests (skipped|aborted)/ { ignored += $2 }
        /^WARNING( in native method|: JNI)/ { warned = 1 }
        END { print ok + 0, bad + warned, ignored + 0 }'
}

print_totals() {
    local name
    for name in "${failed_steps[@]}"; do say "FAILED: $name"; done
    echo "$passed passed, $failed failed, $skipped skipped"
    ((failed == 0))
}
