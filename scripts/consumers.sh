# shellcheck shell=bash
# ./run consumers: uses the published artifacts as other people's builds do, outside the checkout.

CONSUMER_JAVAS=(8 17 25)
CONSUMER_ITERATIONS=200

install_maven() { conda create "$1" --no-deps maven; }

# new_consumer KIND FOLDER: a project of its own, with the demo's sources and a program for JavaCPP's layout.
new_consumer() {
    cp -r "examples/consumers/$1" "$2"
    cp -r examples/consumers/src "$2"
    cp -r examples/java/src "$2"
    mkdir "$2/examples"
    cp -r examples/models "$2/examples"
}

# run_consumer FOLDER JAVA DATA: the jobs, on the class path that the project's build resolved.
# `step` gives it a subshell.
run_consumer() {
    local -x PATH=${2%/*}:$PATH CLASSPATH="$1/out/classes:$1/out/lib/*"
    cd "$1" || return
    java -version 2>&1 | sed -n 1p
    run_java org.ferrocaffe.consumer.DropIn examples/models/cifar10_quick.prototxt || return
    java -jar out/lib/ferrocaffe-core-*.jar -version || return
    run_demo "$3" lenet.caffemodel "$CONSUMER_ITERATIONS" |
        awk '{ print } /^accuracy / { accuracy = $2 } END { exit !(accuracy > 0.7) }'
}

count_one() { awk '/^accuracy / && $2 > 0.7 { ok = 1 } END { print ok + 0, 0, 0 }'; }

run_consumers() {
    local data maven=mvn version kind major java repository=-Dmaven.repo.local=$TOOLS/maven-repository
    data=$(fashion_mnist) || die "Fashion-MNIST cannot be downloaded"
    if ! has mvn; then
        maven=$(install_once maven install_maven)/bin/mvn || die "Maven is missing. Put it on the PATH."
    fi
    consumers=$(mktemp --directory)
    trap 'rm -rf "$consumers"' EXIT

    say "Publishing from a clone of the last commit"
    git clone --quiet "file://$PWD" "$consumers/clone"
    rm -rf "$TOOLS/maven-repository/org/ferrocaffe"
    CARGO_TARGET_DIR=$(realpath --canonicalize-missing "$TARGET") "$consumers/clone/run" publish "$repository"
    version=$(sed -En 's/^version = "(.+)"/\1/p' "$consumers/clone/Cargo.toml")
    rm -rf "$consumers/clone"

    say "Building a Maven project and a Gradle project"
    new_consumer maven "$consumers/maven"
    "$maven" --batch-mode --quiet --file "$consumers/maven" "$repository" "-Dferrocaffe.version=$version" compile
    new_consumer gradle "$consumers/gradle"
    gradle_project=$consumers/gradle run_gradle --quiet "$repository" "-PferrocaffeVersion=$version" gather

    for major in "${CONSUMER_JAVAS[@]}"; do
        java=$(java_of_version "$major") || die "Java $major is missing, and micromamba cannot install it"
        for kind in maven gradle; do
            step "$kind on Java $major" count_one run_consumer "$consumers/$kind" "$java" "$(realpath "$data")"
        done
    done
}
