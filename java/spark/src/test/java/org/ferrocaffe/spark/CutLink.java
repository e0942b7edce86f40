package org.ferrocaffe.spark;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.TimeUnit;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;

/** The driver of {@link TwoHostsTest}. It trains twice, and cuts the link in the second run. */
final class CutLink {
    private static final int LAST = 10;

    private CutLink() {}

    /** The arguments are the master, the mode, a folder, the class path, and the command that cuts. */
    public static void main(String[] args) throws IOException, InterruptedException {
        SparkSession spark = SparkSession.builder().master(args[0]).config("spark.ui.enabled", "false")
            .config("spark.executor.extraClassPath", args[3])
            .config("spark.executor.extraJavaOptions", "-XX:+UseSerialGC -XX:TieredStopAtLevel=1").getOrCreate();
        new Slots(spark.sparkContext(), 300).await(2);
        Path folder = Paths.get(args[2]);
        Dataset<Row> rows = Line.rows(spark);
        CaffeEstimator estimator =
            Line.estimator(folder, "max_iter: " + LAST).setMode(args[1]).setNumWorkers(2).setSyncInterval(1);
        System.out.println("whole: " + Arrays.toString(Line.weights(estimator.fit(rows))));

        Line.estimator(folder, "snapshot: 1 max_iter: " + LAST);
        CompletableFuture<CaffeModel> training =
            CompletableFuture.supplyAsync(() -> estimator.setSnapshotPrefix(folder + "/run").fit(rows));
        while (!Files.exists(folder.resolve("run_iter_1.solverstate")) && !training.isDone()) {
            Thread.sleep(5);
        }
        int status = new ProcessBuilder(Arrays.copyOfRange(args, 4, args.length)).inheritIO().start().waitFor();
        long start = System.nanoTime();
        System.out.println("in time: " + (status == 0 && !Files.exists(folder.resolve("run_iter_5.solverstate"))));
        try {
            System.out.println("cut: " + Arrays.toString(Line.weights(training.join())));
        } catch (CompletionException e) {
            System.out.println("cut: " + e.getCause());
        }
        System.out.println("seconds: " + TimeUnit.NANOSECONDS.toSeconds(System.nanoTime() - start));
        // Stopping Spark would wait for the host that is out of reach.
        Runtime.getRuntime().halt(0);
    }
}
