# shellcheck shell=bash
# Runs the Spark programs on a cluster of their own: a master, workers and executor JVMs, all on loopback.

# Sets the line of Spark to run on. Spark 3.5 does not start on a Java beyond 21.
choose_spark() {
    spark_line=${FERROCAFFE_SPARK:-$(($(java_major) > 21 ? 4 : 3))}
    [[ $spark_line == [34] ]] || die "FERROCAFFE_SPARK is '$spark_line'; expected 3 or 4"
}

spark_version() { sed -n "s/^spark$1 = .*:\(.*\)\"/\1/p" java/gradle/libs.versions.toml; }

# spark_submit EXECUTORS CLASS ARGS...: what spark-submit does with the released JARs. Each executor has one core.
spark_submit() {
    local executors=$1 class=$2 jars log="-Dlog4j2.configurationFile=$PWD/examples/spark/log4j2.properties"
    shift 2
    jars=(build/dist/spark/*.jar build/jars/spark/ferrocaffe-{examples-java,bench-spark}-*.jar)
    local -x SPARK_HOME=$PWD/build/spark$spark_line SPARK_SCALA_VERSION=2.$((spark_line == 3 ? 12 : 13))
    local -x SPARK_LOCAL_IP=127.0.0.1 SPARK_LOCAL_HOSTNAME=localhost CLASSPATH=
    rm -rf "$SPARK_HOME/work"
    run_java @scripts/spark-java-options -Xmx3g "$log" -cp "$SPARK_HOME/jars/*" org.apache.spark.deploy.SparkSubmit \
        --master "local-cluster[$executors,1,2048]" --executor-memory 2g --conf spark.ui.enabled=false \
        --conf spark.executor.extraJavaOptions=-XX:+UseSerialGC --jars "$(IFS=, && echo "${jars[*]}")" \
        --class "$class" build/jars/spark/ferrocaffe-examples-spark-*.jar "$@"
}

build_spark_programs() {
    choose_spark
    build_dist sparkDist sparkPrograms ":spark:spark${spark_line}Home"
}

run_spark_demo() { spark_submit 2 org.ferrocaffe.examples.TrainLeNetOnSpark "$@"; }

run_spark_bench() {
    local folder
    if [[ $* == allreduce ]]; then
        build_dist programs
        run_java org.ferrocaffe.bench.TimeAllReduce bench/nets/{lenet,alexnet,googlenet,resnet50}.prototxt
    elif [[ ${1:-} == onnx ]]; then
        build_dist sparkDist programs
        choose_spark
        folder=$(install_once "pyspark-peer-$spark_line" pip_install "pyspark==$(spark_version "$spark_line")" \
            'pandas>=2.2,<3' pyarrow setuptools 'opencv-python-headless>=4.8,<5' 'onnxruntime>=1.20,<2') ||
            die "PySpark and ONNX Runtime cannot be installed."
        PATH=$folder/bin:$PWD/build/dist/bin:$PATH PYTHONPATH=python CLASSPATH='' \
            python bench/spark/beside_onnx.py "${@:2}"
    else
        build_spark_programs
        spark_submit 2 org.ferrocaffe.bench.TimeSpark bench/nets "$@"
    fi
}

install_seaweedfs() { conda create "$1" --no-deps seaweedfs=4.18; }

cluster_tests() {
    cargo build --workspace && run_gradle "-PnativeLibrary=$(realpath "$TARGET")/debug/libferrocaffe_jni.so" \
        -Pclusters --continue :spark:test :spark:testOnSpark4
}

# PySpark, S3, and two hosts in network namespaces, on both lines of Spark.
run_cluster_tests() {
    local line version folder
    for line in 3 4; do
        version=$(spark_version "$line")
        if folder=$(install_once "pyspark-$version" pip_install "pyspark==$version" numpy setuptools); then
            export "FERROCAFFE_PYSPARK$line=$folder/bin/python"
        else
            say "PySpark $version cannot be installed, so its tests will be skipped"
        fi
    done
    if has micromamba && folder=$(install_once seaweedfs-4.18 install_seaweedfs); then
        export FERROCAFFE_SEAWEEDFS=$folder/bin/weed
    else
        say "SeaweedFS is missing (micromamba would install it), so the test of S3 will be skipped"
    fi
    step "Spark on clusters" count_junit cluster_tests
}
