package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.TimeUnit;

/** A finished child process. */
final class Child {
    final int status;
    final String out;
    final String err;

    private Child(int status, String out, String err) {
        this.status = status;
        this.out = out;
        this.err = err;
    }

    /** The command of a JVM with the tests' class path and JNI checks. */
    static ProcessBuilder jvm(String... arguments) {
        return jvm(Paths.get(System.getProperty("java.home"), "bin", "java"), javaVersion() >= 22, arguments);
    }

    /** The same on a Java with virtual threads. Skips the test where there is none. */
    static ProcessBuilder jvmWithVirtualThreads(String... arguments) {
        return javaVersion() >= 21 ? jvm(arguments) : jvm(Checks.folderOrSkip("FERROCAFFE_JAVA_25"), true, arguments);
    }

    private static int javaVersion() {
        return Integer.parseInt(System.getProperty("java.specification.version").replaceFirst("^1\\.", ""));
    }

    private static ProcessBuilder jvm(Path java, boolean needsNativeAccess, String... arguments) {
        List<String> command = new ArrayList<>(
            Arrays.asList(java.toString(), "-Xcheck:jni", "-cp", System.getProperty("java.class.path")));
        if (needsNativeAccess) {
            command.add("--enable-native-access=ALL-UNNAMED");
        }
        command.addAll(Arrays.asList(arguments));
        return new ProcessBuilder(command);
    }

    /** Hides every GPU, so that a test of their absence also runs where there are some. */
    static ProcessBuilder withoutGpu(ProcessBuilder command) {
        command.environment().put("CUDA_VISIBLE_DEVICES", "");
        command.environment().put("FERROCAFFE_GPU_BACKEND", "cuda");
        command.environment().remove("FERROCAFFE_CPU_FALLBACK");
        return command;
    }

    /** Runs real_caffe.py, or skips the test where real Caffe is absent. */
    static float[] askRealCaffe(String... arguments) throws IOException, InterruptedException {
        Path python = Checks.realCaffe().resolve("bin/python");
        Path script = Files.createTempDirectory("ferrocaffe-peer").resolve("real_caffe.py");
        try (InputStream source = Child.class.getResourceAsStream("real_caffe.py")) {
            Files.copy(source, script);
            ProcessBuilder command = new ProcessBuilder(python.toString(), script.toString());
            command.command().addAll(Arrays.asList(arguments));
            String[] lines = succeed(command).out.trim().split("\n");
            float[] numbers = new float[lines.length];
            for (int i = 0; i < lines.length; i++) {
                numbers[i] = Float.parseFloat(lines[i]);
            }
            return numbers;
        } finally {
            Files.deleteIfExists(script);
            Files.delete(script.getParent());
        }
    }

    static Child succeed(ProcessBuilder command) throws IOException, InterruptedException {
        Child child = run(command);
        assertEquals(0, child.status, child.out + child.err);
        return child;
    }

    /** Fails if the process hangs, or if the JVM or Rust complains. */
    static Child run(ProcessBuilder command) throws IOException, InterruptedException {
        Path out = Files.createTempFile("ferrocaffe-child", ".out");
        Path err = Files.createTempFile("ferrocaffe-child", ".err");
        Process process = command.redirectOutput(out.toFile()).redirectError(err.toFile()).start();
        try {
            assertTrue(process.waitFor(10, TimeUnit.MINUTES), "the process did not end");
            Child child = new Child(process.exitValue(), read(out), read(err));
            for (String complaint : new String[] {"WARNING in native", "WARNING: JNI", "FATAL ERROR", "panicked"}) {
                assertFalse((child.out + child.err).contains(complaint), child.out + child.err);
            }
            return child;
        } finally {
            process.destroyForcibly();
            Files.delete(out);
            Files.delete(err);
        }
    }

    private static String read(Path file) throws IOException {
        return new String(Files.readAllBytes(file), StandardCharsets.UTF_8);
    }
}
