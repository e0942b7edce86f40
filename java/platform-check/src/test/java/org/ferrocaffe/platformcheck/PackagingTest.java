package org.ferrocaffe.platformcheck;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.File;
import java.io.IOException;
import java.net.URISyntaxException;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.TimeUnit;
import me.lucko.jarrelocator.JarRelocator;
import me.lucko.jarrelocator.Relocation;
import org.ferrocaffe.Ferrocaffe;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The JAR with this platform's classifier, as it is and as users repack it. */
class PackagingTest {
    private static final String PLATFORM = System.getProperty("platform");
    private static final Path JAR = Paths.get(System.getProperty("platform.jar"));
    private static final String MAIN = "org.ferrocaffe.internal.Main";

    @TempDir
    Path folder;

    /** Maps a file with the name of musl's loader, as a JVM on Alpine has. */
    static final class OnMusl {
        static Object mapped;

        public static void main(String[] args) throws IOException {
            try (FileChannel file = FileChannel.open(Files.write(Paths.get(args[0]), new byte[1]))) {
                mapped = file.map(FileChannel.MapMode.READ_ONLY, 0, 1);
            }
            Ferrocaffe.liveHostBytes();
        }
    }

    private static Path locationOf(Class<?> type) throws URISyntaxException {
        return Paths.get(type.getProtectionDomain().getCodeSource().getLocation().toURI());
    }

    private String java(Path jar, int status, String... arguments) throws Exception {
        Path log = folder.resolve("log");
        Path java = Paths.get(System.getProperty("java.home"), "bin", "java");
        ProcessBuilder command = new ProcessBuilder(java.toString(), "-XX:TieredStopAtLevel=1", "-cp",
            jar + File.pathSeparator + locationOf(Main.class) + File.pathSeparator + locationOf(OnMusl.class));
        command.command().addAll(Arrays.asList(arguments));
        if (PLATFORM.startsWith("linux")) {
            // Java takes the encoding of file names from the locale.
            command.environment().put("LC_ALL", "C.UTF-8");
        }
        Process process = command.redirectErrorStream(true).redirectOutput(log.toFile()).start();
        try {
            assertTrue(process.waitFor(10, TimeUnit.MINUTES));
        } finally {
            process.destroyForcibly();
        }
        String output = new String(Files.readAllBytes(log), StandardCharsets.UTF_8);
        assertEquals(status, process.exitValue(), output);
        return output;
    }

    private static void assertNames(String message, String... fragments) {
        for (String fragment : fragments) {
            assertTrue(message.contains(fragment), "'" + fragment + "' is not in: " + message);
        }
    }

    private Path relocate(String from, String to, List<String> excluded) throws IOException {
        Path shaded = folder.resolve("shaded.jar");
        Relocation rule = new Relocation(from, to, Collections.emptyList(), excluded);
        new JarRelocator(JAR.toFile(), shaded.toFile(), Collections.singletonList(rule)).run();
        return shaded;
    }

    @Test
    void itTrainsResumesAndLoadsInSeveralJvms() throws Exception {
        assertNames(java(JAR, 0, Main.class.getName(), ".", "unused", "training", "files", "loader"),
            "6 passed, 0 failed, 0 skipped");
    }

    @Test
    void itRunsTheTrainedModels() throws Exception {
        String output = java(JAR, 0, Main.class.getName(), ".",
            System.getenv().getOrDefault("FERROCAFFE_SHARED", "../shared"), "models");
        assumeTrue(output.contains(" 0 skipped"), output);
        assertNames(output, "5 passed");
    }

    @Test
    void onAnotherPlatformItSaysWhichJarToUse() throws Exception {
        String[][] others = {{"Linux", "amd64", "linux-x86_64"}, {"Linux", "aarch64", "linux-aarch64"},
            {"Windows Server 2022", "amd64", "windows-x86_64"}, {"Mac OS X", "aarch64", "macos-aarch64"},
            {"Mac OS X", "x86_64", "macos-x86_64"}};
        for (String[] other : others) {
            if (!PLATFORM.equals(other[2])) {
                assertNames(java(JAR, 1, "-Dos.name=" + other[0], "-Dos.arch=" + other[1], MAIN, "-version"),
                    "the library only for " + PLATFORM + ".", "the classifier " + other[2]);
            }
        }
    }

    @Test
    void muslIsNamedBesideTheSupportedPlatforms() throws Exception {
        assumeTrue(PLATFORM.startsWith("linux"));
        assertNames(java(JAR, 1, OnMusl.class.getName(), folder.resolve("ld-musl-x86_64.so.1").toString()),
            "NativeLibraryException", "no library for linux-musl-", "linux-x86_64, linux-aarch64, windows-x86_64");
    }

    @Test
    void relocationIsNamedAsTheCause() throws Exception {
        Path shaded = relocate("org.ferrocaffe", "shaded.ferrocaffe", Collections.emptyList());
        assertNames(java(shaded, 1, "shaded.ferrocaffe.internal.Main", "-version"), "relocated",
            "org.ferrocaffe.internal.Engine is now shaded.ferrocaffe.internal.Engine", "Exclude org.ferrocaffe.**");
    }

    @Test
    void soIsRelocatingOnlyThePublicClasses() throws Exception {
        Path shaded = relocate("org.ferrocaffe", "shaded.ferrocaffe", Arrays.asList("org.ferrocaffe.internal.**"));
        assertNames(java(shaded, 1, MAIN, "-version"), "relocated", "is now shaded.ferrocaffe.NativeLibraryException");
    }

    @Test
    void theExclusionThatTheErrorGivesWorks() throws Exception {
        Path shaded = relocate("org", "shaded.org", Arrays.asList("org.ferrocaffe.**"));
        assertNames(java(shaded, 0, MAIN, "-version"), "ferrocaffe " + Ferrocaffe.version());
    }
}
