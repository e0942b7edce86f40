package org.ferrocaffe.spark;

import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.sql.Row;

/** The tests' code that runs on executors, which must not initialise the other classes. */
final class Tasks {
    private Tasks() {}

    static JavaRDD<Row> partitions(Row[][] parts) {
        return Cluster.CONTEXT.parallelize(Arrays.asList(parts), parts.length)
            .flatMap(part -> Arrays.asList(part).iterator());
    }

    /** A barrier stage has a task on each executor. */
    private static JavaRDD<Integer> onEach() {
        return AllReduce.asBarrier(Cluster.CONTEXT.parallelize(Arrays.asList(0, 1), 2));
    }

    static List<String> residents() {
        return new ArrayList<>(onEach().flatMap(unused -> Residents.keys().iterator()).collect());
    }

    static List<String> executorProcesses() {
        return onEach().map(unused -> process()).collect();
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
