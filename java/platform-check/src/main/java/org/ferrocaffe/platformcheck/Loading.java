package org.ferrocaffe.platformcheck;

import static org.ferrocaffe.platformcheck.Main.require;

import java.io.File;
import java.io.IOException;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.charset.Charset;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.ferrocaffe.Diagnosis;
import org.ferrocaffe.Doctor;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;

/** Loads the JAR's library in several class loaders and JVMs. */
public final class Loading {
    /** The words before the program of a child JVM, such as an emulator's. */
    static final String LAUNCHER = System.getProperty("check.launcher", "");

    private static final int JVMS_AT_ONCE = 3;
    /** Windows cannot delete a loaded library, so the last JVM's stays. */
    private static final int COPIES_LEFT = System.getProperty("os.name").startsWith("Windows") ? 1 : 0;

    private Loading() {}

    /** A child JVM. The awkward name is added here, since Java's arguments on Windows are in a code page. */
    public static void main(String[] args) throws Exception {
        if ("awkward".equals(args[0])) {
            System.setProperty("ferrocaffe.cache_dir",
                Paths.get(System.getProperty("ferrocaffe.cache_dir"), Main.AWKWARD_NAME).toString());
        }
        if ("twice".equals(args[0])) {
            inTwoClassLoaders();
        }
        use();
    }

    /** Runs a net. */
    public static void use() {
        String text = "layer { name: 'x' type: 'Input' top: 'x' input_param { shape { dim: 2 } } }"
            + "layer { name: 'y' type: 'ReLU' bottom: 'x' top: 'y' }";
        try (Net net = Net.parse(text, Phase.TEST, Options.defaults())) {
            net.blob("x").write(new float[] {-1, 2});
            net.forward();
            float[] result = net.blob("y").read();
            require(Arrays.equals(new float[] {0, 2}, result), "the net gave " + Arrays.toString(result));
        }
    }

    static void inTwoClassLoaders() throws Exception {
        URL[] jars = {locationOf(Net.class), locationOf(Loading.class)};
        try (URLClassLoader first = new URLClassLoader(jars, null);
            URLClassLoader second = new URLClassLoader(jars, null)) {
            for (ClassLoader loader : Arrays.asList(first, second, first)) {
                loader.loadClass(Loading.class.getName()).getMethod("use").invoke(null);
            }
        }
    }

    static void leavesNoPile(Path folder) throws Exception {
        Path cache = folder.resolve("with spaces");
        runJvms(JVMS_AT_ONCE, cache, "twice");
        for (int start = 0; start < 2; start++) {
            runJvms(1, cache, "once");
            requireNoPile(cache);
        }
    }

    static void inAnAwkwardFolder(Path folder) throws Exception {
        Path cache = folder.resolve("cache");
        for (int start = 0; start < 2; start++) {
            runJvms(1, cache, "awkward");
            requireNoPile(cache);
        }
    }

    static void forTheDoctor() {
        Diagnosis diagnosis = Doctor.defaults().withTimeout(Duration.ofMinutes(10)).run();
        require(diagnosis.isHealthy(), diagnosis.toString());
    }

    private static void requireNoPile(Path folder) throws IOException {
        try (Stream<Path> files = Files.walk(folder)) {
            List<Path> left = files.filter(Files::isRegularFile).collect(Collectors.toList());
            require(left.size() <= COPIES_LEFT, "these files are left: " + left);
        }
    }

    private static URL locationOf(Class<?> type) {
        return type.getProtectionDomain().getCodeSource().getLocation();
    }

    private static void runJvms(int count, Path cache, String mode) throws Exception {
        List<String> command = new ArrayList<>(Arrays.asList(LAUNCHER.split(" ")));
        command.removeIf(String::isEmpty);
        command.addAll(Arrays.asList(Paths.get(System.getProperty("java.home"), "bin", "java").toString(),
            "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Dferrocaffe.cache_dir=" + cache,
            "-Djava.io.tmpdir=" + cache, "-cp", System.getProperty("java.class.path"), Loading.class.getName(), mode));
        File log = cache.resolveSibling("log").toFile();
        List<Process> children = new ArrayList<>();
        try {
            while (children.size() < count) {
                children.add(new ProcessBuilder(command).redirectErrorStream(true)
                    .redirectOutput(ProcessBuilder.Redirect.appendTo(log)).start());
            }
            for (Process child : children) {
                require(child.waitFor(10, TimeUnit.MINUTES) && child.exitValue() == 0,
                    "a JVM failed: " + new String(Files.readAllBytes(log.toPath()), Charset.defaultCharset()));
            }
        } finally {
            children.forEach(Process::destroyForcibly);
        }
    }
}
