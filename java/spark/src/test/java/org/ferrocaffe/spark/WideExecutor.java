package org.ferrocaffe.spark;

import java.nio.file.Paths;
import java.util.Collections;
import java.util.HashSet;
import org.apache.spark.BarrierTaskContext;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.sql.SparkSession;

/** A program for {@link ProgramsTest}, on one executor with eight cores whose GPU four tasks share. */
final class WideExecutor {
    private WideExecutor() {}

    public static void main(String[] args) {
        SparkSession spark = SparkSession.builder().master("local-cluster[1,8,1024]")
            .config("spark.ui.enabled", "false")
            .config("spark.executor.extraClassPath", args[0])
            .config("spark.executor.extraJavaOptions", "-XX:+UseSerialGC -XX:TieredStopAtLevel=1")
            .config("spark.worker.resource.gpu.amount", "1")
            .config("spark.worker.resource.gpu.discoveryScript",
                Paths.get("java/spark/find-gpus.sh").toAbsolutePath().toString())
            .config("spark.executor.cores", "8")
            .config("spark.executor.resource.gpu.amount", "1")
            .config("spark.task.resource.gpu.amount", "0.25").getOrCreate();
        try {
            Slots slots = new Slots(spark.sparkContext(), 300);
            slots.await(1);
            System.out.println("slots: " + slots.count());
            JavaSparkContext context = JavaSparkContext.fromSparkContext(spark.sparkContext());
            JavaRDD<Integer> tasks = AllReduce.asBarrier(context.parallelize(Collections.nCopies(3, 0), 3));
            System.out.println("meetings: " + new HashSet<>(tasks.map(unused -> meet()).collect()));
        } finally {
            spark.stop();
        }
    }

    private static String meet() {
        BarrierTaskContext task = BarrierTaskContext.get();
        try (Meeting meeting = Meeting.join(task, task.allGather(SparkEnv.get().executorId() + " "))) {
            task.barrier();
            return meeting.size + " at " + System.identityHashCode(meeting.barrier);
        }
    }
}
