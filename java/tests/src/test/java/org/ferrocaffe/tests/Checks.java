package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.concurrent.Callable;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import org.bytedeco.javacpp.FloatPointer;
import org.junit.jupiter.api.function.Executable;

/** Assertions and helpers that the tests share. */
final class Checks {
    private Checks() {}

    /** Expects an exception whose message has every one of the fragments. */
    static void assertFails(Class<? extends Throwable> type, Executable action, String... fragments) {
        assertNames(assertThrows(type, action).getMessage(), fragments);
    }

    static void assertNames(String message, String... fragments) {
        for (String fragment : fragments) {
            assertTrue(message.contains(fragment), "'" + fragment + "' is not in: " + message);
        }
    }

    /** Expects the distance between two vectors to be at most a share of the expected one's length, which is not 0. */
    static void assertClose(float[] expected, float[] actual, double tolerance, String what) {
        assertEquals(expected.length, actual.length, what);
        double error = 0;
        double norm = 0;
        for (int i = 0; i < expected.length; i++) {
            error += Math.pow(expected[i] - actual[i], 2);
            norm += Math.pow(expected[i], 2);
        }
        double relative = Math.sqrt(error / norm);
        assertTrue(relative <= tolerance, what + " differs by " + relative + " of its norm");
    }

    static float[] read(FloatPointer pointer) {
        float[] values = new float[(int) pointer.limit()];
        pointer.get(values);
        return values;
    }

    static Path write(Path file, String text) throws IOException {
        return Files.write(file, text.getBytes(StandardCharsets.UTF_8));
    }

    /** A stack size of 0 is the default. */
    static <T> T onNewThread(long stackBytes, Callable<T> work) throws Exception {
        FutureTask<T> task = new FutureTask<>(work);
        new Thread(null, task, "test", stackBytes).start();
        return task.get(5, TimeUnit.MINUTES);
    }

    static void collectGarbage() throws InterruptedException {
        for (int i = 0; i < 3; i++) {
            System.gc();
            Thread.sleep(20);
        }
    }

    /** A figure of /proc/self/status, such as VmRSS. */
    static long mebibytes(String figure) throws IOException {
        return Files.readAllLines(Paths.get("/proc/self/status")).stream().filter(line -> line.startsWith(figure + ":"))
            .mapToLong(line -> Long.parseLong(line.replaceAll("\\D", "")) >> 10).findFirst().getAsLong();
    }

    /** Returns the folder that an environment variable names, or skips the test. */
    static Path folderOrSkip(String variable) {
        String folder = System.getenv(variable);
        assumeTrue(folder != null && !folder.isEmpty(), variable + " is not set");
        return Paths.get(folder);
    }

    /** Returns the prefix of BVLC Caffe. Without one the test is skipped, or fails under {@code CI=true}. */
    static Path realCaffe() {
        String variable = "FERROCAFFE_REAL_CAFFE";
        boolean isSet = !System.getenv().getOrDefault(variable, "").isEmpty();
        assertTrue(isSet || !"true".equals(System.getenv("CI")), variable + " is not set");
        return folderOrSkip(variable);
    }
}
