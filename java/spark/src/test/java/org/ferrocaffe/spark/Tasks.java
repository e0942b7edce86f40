package org.ferrocaffe.spark;

import java.lang.management.ManagementFactory;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.function.MapFunction;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Encoders;
import org.apache.spark.sql.Row;
import org.ferrocaffe.internal.DefinitionOps;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.Services;

/** The tests' code that runs on executors, which must not initialise the other classes. */
final class Tasks {
    private Tasks() {}

    static JavaRDD<Row> partitions(Row[][] parts) {
        return Cluster.CONTEXT.parallelize(Arrays.asList(parts), parts.length)
            .flatMap(part -> Arrays.asList(part).iterator());
    }

    /** The lengths of an array column, as a user's typed step reads them. */
    static List<Integer> lengths(Dataset<Row> rows, String column) {
        int position = rows.schema().fieldIndex(column);
        return rows.map((MapFunction<Row, Integer>) row -> row.getList(position).size(), Encoders.INT())
            .collectAsList();
    }

    /** A barrier stage has a task on each executor. */
    private static JavaRDD<Integer> onEach() {
        return AllReduce.asBarrier(Cluster.CONTEXT.parallelize(Arrays.asList(0, 1), 2));
    }

    static List<String> residents() {
        return new ArrayList<>(onEach().flatMap(unused -> Residents.keys().iterator()).collect());
    }

    /** Of both executors together. */
    static long nativeBytes() {
        return onEach().map(unused -> Services.get().liveHostBytes()).reduce(Long::sum);
    }

    static List<String> executorProcesses() {
        return onEach().map(unused -> process()).collect();
    }

    /** Runs a barrier stage after the files of its shuffle, but for the first worker's shard, have been lost. */
    static long joinAfterLosingTheShuffle() {
        Map<Integer, String> homes = new HashMap<>();
        JavaRDD<Shard> shards = Shards.deal(Cluster.CONTEXT.parallelize(Arrays.asList(new byte[1], new byte[1]), 1), 2,
            2, "lost", homes);
        homes.put(0, shards.map(shard -> "executor_localhost_" + SparkEnv.get().executorId()).first());
        onEach().foreach(unused -> {
            try (Stream<Path> files = Files.walk(Paths.get(System.getenv("SPARK_EXECUTOR_DIRS")))) {
                files.filter(file -> file.getFileName().toString().startsWith("shuffle_"))
                    .forEach(file -> file.toFile().delete());
            }
        });
        return AllReduce.asBarrier(shards).map(shard -> {
            String solver = "lr_policy: 'fixed' net_param { layer { type: 'Input' top: 'x' } }";
            try (NativeSolver idle = NativeSolver.create(
                DefinitionOps.get().parseSolver(solver.getBytes(StandardCharsets.UTF_8), ""), NativeOptions.CPU)) {
                AllReduce.during(() -> {}, idle, 2, 300);
            }
            return shard.size;
        }).repartition(1).count();
    }

    static String process() {
        return ManagementFactory.getRuntimeMXBean().getName().split("@")[0];
    }

    static long runUntilKilled() {
        return Cluster.CONTEXT.parallelize(Arrays.asList(0), 1).map(unused -> {
            while (!TaskContext.get().isInterrupted()) {
                Thread.sleep(10);
            }
            return 0;
        }).count();
    }
}
