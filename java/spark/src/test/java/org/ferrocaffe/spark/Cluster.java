package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.List;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.hadoop.fs.FileAlreadyExistsException;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.RawLocalFileSystem;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.Device;
import org.junit.jupiter.api.function.Executable;

/**
 * The tests' one cluster: two executor JVMs on loopback, to each of which Spark assigns GPU 0. Where that card exists,
 * they both use it.
 */
final class Cluster {
    static final boolean HAS_GPU = Device.gpuCount() > 0 || "1".equals(System.getenv("FERROCAFFE_REQUIRE_GPU"));
    static final String DEVICE = HAS_GPU ? "auto" : "cpu";
    static final Path FIND_GPUS = Paths.get("java/spark/find-gpus.sh").toAbsolutePath();
    static final SparkSession SPARK = start();
    static final JavaSparkContext CONTEXT = JavaSparkContext.fromSparkContext(SPARK.sparkContext());

    private static final AtomicInteger GROUPS = new AtomicInteger();

    private Cluster() {}

    /** Local files under a scheme that the library cannot open by itself. */
    public static class Remote extends RawLocalFileSystem {
        @Override
        public URI getUri() {
            return URI.create("remote:///");
        }

        @Override
        public FileStatus getFileStatus(org.apache.hadoop.fs.Path path) throws IOException {
            FileStatus status = super.getFileStatus(path);
            return new FileStatus(status.getLen(), status.isDirectory(), 1, 1, status.getModificationTime(),
                status.getPath());
        }
    }

    /** Like S3A, it throws rather than rename onto a file. */
    public static final class Bucket extends Remote {
        @Override
        public URI getUri() {
            return URI.create("bucket:///");
        }

        @Override
        public boolean rename(org.apache.hadoop.fs.Path source, org.apache.hadoop.fs.Path target) throws IOException {
            if (exists(target)) {
                throw new FileAlreadyExistsException(target.toString());
            }
            return super.rename(source, target);
        }
    }

    private static SparkSession start() {
        SparkSession spark = SparkSession.builder().master("local-cluster[2,1,1024]").appName("tests")
            .config("spark.ui.enabled", "false")
            .config("spark.sql.shuffle.partitions", "2")
            .config("spark.executor.extraClassPath", System.getProperty("executor.class.path"))
            .config("spark.executor.extraJavaOptions", "-XX:+UseSerialGC -XX:TieredStopAtLevel=1")
            .config("spark.executorEnv.JAVA_HOME", javaOnItsOwnHost().toString())
            .config("spark.executorEnv.FERROCAFFE_PRECISION", "fp32")
            .config("spark.worker.resource.gpu.amount", "1")
            .config("spark.worker.resource.gpu.discoveryScript", FIND_GPUS.toString())
            .config("spark.executor.resource.gpu.amount", "1")
            .config("spark.task.resource.gpu.amount", "1")
            .config("spark.task.maxFailures", "2")
            .config("spark.hadoop.fs.remote.impl", Remote.class.getName())
            .getOrCreate();
        new Slots(spark.sparkContext(), 300).await(2);
        return spark;
    }

    /** NCCL takes processes with different host ids for different machines, and so lets them share a card. */
    private static Path javaOnItsOwnHost() {
        Path home = Paths.get(System.getenv("SPARK_HOME"), "java");
        write(home.resolve("bin/java"),
            "#!/bin/sh\nexport NCCL_HOSTID=$$ NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1\nexec '"
            + System.getProperty("java.home") + "/bin/java' \"$@\"\n");
        assertTrue(home.resolve("bin/java").toFile().setExecutable(true));
        return home;
    }

    /** Returns the file's name. */
    static String write(Path file, String text) {
        try {
            Files.createDirectories(file.getParent());
            return Files.write(file, text.getBytes(StandardCharsets.UTF_8)).toString();
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    /** The partitions end after these numbers of rows, and the last takes the rest. */
    static Dataset<Row> frame(List<Row> rows, StructType schema, int... ends) {
        Row[][] parts = new Row[ends.length + 1][];
        for (int part = 0; part < parts.length; part++) {
            parts[part] = rows.subList(part == 0 ? 0 : ends[part - 1], part < ends.length ? ends[part] : rows.size())
                .toArray(new Row[0]);
        }
        return SPARK.createDataFrame(Tasks.partitions(parts), schema);
    }

    static void assertFails(Executable attempt, String... facts) {
        String message = assertThrows(Exception.class, attempt).toString();
        for (String fact : facts) {
            assertTrue(message.contains(fact), () -> fact + " is missing from: " + message);
        }
    }

    static void assertFailsOnDriver(Executable attempt, String... facts) {
        String group = "group " + GROUPS.incrementAndGet();
        CONTEXT.setJobGroup(group, "");
        try {
            assertFails(attempt, facts);
        } finally {
            CONTEXT.clearJobGroup();
        }
        assertArrayEquals(new int[0], CONTEXT.statusTracker().getJobIdsForGroup(group), "a job was started");
    }

    /** The error is relative to the largest expected value. */
    static void assertClose(float[] expected, float[] actual) {
        assertEquals(expected.length, actual.length);
        float largest = 1e-6f;
        for (float value : expected) {
            largest = Math.max(largest, Math.abs(value));
        }
        assertArrayEquals(expected, actual, 1e-4f * largest);
    }
}
