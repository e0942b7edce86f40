package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.regex.Pattern;
import org.junit.jupiter.api.Test;

class BenchTest {
    /** Runs the driver on the CPU without peers, with this JVM's {@code java} and class path. */
    private static ProcessBuilder driver(String... flags) {
        ProcessBuilder command =
            new ProcessBuilder("python3", "-B", "bench/driver.py", "--device", "cpu", "--caffe=", "--modes");
        command.command().addAll(Arrays.asList(flags));
        command.environment().put("CLASSPATH", System.getProperty("java.class.path"));
        command.environment().merge("PATH", Paths.get(System.getProperty("java.home"), "bin").toString(),
            (path, bin) -> bin + File.pathSeparator + path);
        return command;
    }

    @Test
    void theDriverTimesANetAtTheGivenBatch() throws Exception {
        String out = Child.succeed(driver("--nets", "lenet", "--batch", "3")).out;
        assertTrue(Pattern.compile("\\| lenet \\(3\\) \\| \\d+\\.\\d+ \\|.*\n\nCPU").matcher(out).find(), out);
    }

    @Test
    void aPrecisionThatTheDeviceLacksFailsTheBenchmark() throws Exception {
        Child child = Child.run(driver("--nets", "lenet", "--precision", "tf32"));
        assertEquals(1, child.status);
        assertTrue(child.err.contains("it ran in fp32, not tf32"), child.err);
    }
}
