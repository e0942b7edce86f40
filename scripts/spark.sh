# shellcheck shell=bash
# Runs the Spark programs on a cluster of their own: a master, workers and executor JVMs, all on loopback.

# Sets the line of Spark to run on. Spark 3.5 does not start on a Java beyond 21.
choose_spark() {
    spark_line=${FERROCAFFE_SPARK:-$(($(java_major) > 21 ? 4 : 3))}
    [[ $spark_line == [34] ]] || die "FERROCAFFE_SPARK is '$spark_line'; expected 3 or 4"
}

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
    if [[ $* == allreduce ]]; then
        build_dist programs
        run_java org.ferrocaffe.bench.TimeAllReduce bench/nets/{lenet,alexnet,googlenet,resnet50}.prototxt
    else
        build_spark_programs
        spark_submit 2 org.ferrocaffe.bench.TimeSpark bench/nets "$@"
    fi
}
