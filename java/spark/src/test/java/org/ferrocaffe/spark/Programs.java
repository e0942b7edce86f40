package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.TimeUnit;

/** Other processes of the tests. */
final class Programs {
    private Programs() {}

    /** The command for a JVM with this Spark and the tests' classes. */
    static List<String> java(String... arguments) {
        List<String> command = new ArrayList<>(Arrays.asList(System.getProperty("java.home") + "/bin/java",
            "@scripts/spark-java-options", "-XX:TieredStopAtLevel=1", "-Xmx1g", "-cp",
            System.getProperty("executor.class.path") + ":" + System.getenv("SPARK_HOME") + "/jars/*"));
        command.addAll(Arrays.asList(arguments));
        return command;
    }

    /** Returns what it printed. */
    static String run(ProcessBuilder program, int status) throws IOException, InterruptedException {
        Path output = Files.createTempFile("output", null);
        try {
            Process process = program.redirectErrorStream(true).redirectOutput(output.toFile()).start();
            boolean ended = process.waitFor(10, TimeUnit.MINUTES);
            process.destroy();
            String printed = new String(Files.readAllBytes(output), StandardCharsets.UTF_8).trim();
            assertTrue(ended && process.exitValue() == status, printed);
            return printed;
        } finally {
            Files.delete(output);
        }
    }

    static String run(String... command) throws IOException, InterruptedException {
        return run(new ProcessBuilder(command), 0);
    }

    static void stop(Process process) throws InterruptedException {
        process.destroy();
        if (!process.waitFor(30, TimeUnit.SECONDS)) {
            process.destroyForcibly().waitFor();
        }
    }
}
