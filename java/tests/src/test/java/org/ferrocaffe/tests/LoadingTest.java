package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.File;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.jar.JarEntry;
import java.util.jar.JarFile;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.Net;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The core JAR and the loading of its library, in child JVMs. {@link BoundaryTest} has the failures' messages. */
class LoadingTest {
    private static final String LIBRARY = "org/ferrocaffe/native/linux-x86_64/libferrocaffe_jni.so";
    private static final String USE_LIBRARY = BoundaryTest.UseLibrary.class.getName();
    private static final String RESULT = "loss 0.693";

    @TempDir
    Path folder;

    private static Path coreJar() throws Exception {
        return Paths.get(Net.class.getProtectionDomain().getCodeSource().getLocation().toURI());
    }

    private static ProcessBuilder plainJava(String... arguments) {
        ProcessBuilder command = new ProcessBuilder(Child.jvm().command().get(0));
        command.command().addAll(Arrays.asList(arguments));
        return command;
    }

    private ProcessBuilder unpackingInFolder(String mainClass) {
        return Child.jvm("-XX:TieredStopAtLevel=1", "-Dferrocaffe.cache_dir=" + folder, mainClass);
    }

    @Test
    void severalJvmsUnpackIntoOneFolderAtOnce() throws Exception {
        Callable<Child> jvm = () -> Child.succeed(unpackingInFolder(USE_LIBRARY));
        ExecutorService pool = Executors.newCachedThreadPool();
        try {
            for (Future<Child> child : pool.invokeAll(Collections.nCopies(4, jvm))) {
                assertTrue(child.get().out.startsWith(RESULT), child.get().out);
            }
        } finally {
            pool.shutdown();
        }
        assertArrayEquals(new String[0], folder.toFile().list());
    }

    @Test
    void theJarHasTheNoticesOfWhatItsLibraryEmbeds() throws Exception {
        String notices;
        try (JarFile jar = new JarFile(coreJar().toFile());
                InputStream file = jar.getInputStream(jar.getEntry("META-INF/THIRD-PARTY-NOTICES.txt"))) {
            notices = new Scanner(file, "UTF-8").useDelimiter("\\A").next();
        }
        for (String part : new String[] {"\nprost ", "\ncudarc ", "\njni ", "Rust's standard library",
            "Permission is hereby granted", "The OpenLDAP Public License", "Howard Chu", "SIL Open Font License"}) {
            assertTrue(notices.contains(part), part);
        }
        assertFalse(notices.contains("\nlibtest-mimic ") || notices.contains("\nprotox "), "these are not embedded");
    }

    @Test
    void aDamagedLibraryInTheJarIsNeverLoaded() throws Exception {
        Path damaged = folder.resolve(LIBRARY);
        Files.createDirectories(damaged.getParent());
        try (InputStream library = Net.class.getResourceAsStream("/" + LIBRARY)) {
            Files.copy(library, damaged);
        }
        Files.write(damaged, Arrays.copyOf(Files.readAllBytes(damaged), 100_000));
        String classPath = folder + File.pathSeparator + System.getProperty("java.class.path");
        String out = Child.succeed(Child.jvm("-cp", classPath, USE_LIBRARY)).out;
        assertTrue(out.contains("is damaged"), out);
    }

    /** Mounts each folder anew, in a namespace that only the child sees. Skips where that is not allowed. */
    private static ProcessBuilder withMounts(ProcessBuilder command, String options, Path... folders) throws Exception {
        StringBuilder script = new StringBuilder();
        for (Path mounted : folders) {
            script.append("mount -t tmpfs -o ").append(options).append(" none '").append(mounted).append("' && ");
        }
        String unshare = "exec unshare --map-root-user --mount sh -c \"$0\" sh \"$@\"";
        assumeTrue(Child.run(new ProcessBuilder("sh", "-c", unshare, script + "true")).status == 0,
            "this user cannot make a mount namespace");
        command.command().addAll(0, Arrays.asList("sh", "-c", unshare, script + "exec \"$@\""));
        return command;
    }

    @Test
    void aNoexecOrReadOnlyOrFullFolderIsPassedOver() throws Exception {
        Path temporary = Files.createDirectory(folder.resolve("tmp"));
        Path home = Files.createDirectory(folder.resolve("home"));
        for (String options : new String[] {"noexec", "ro", "size=64k"}) {
            ProcessBuilder jvm = Child.jvm("-Djava.io.tmpdir=" + temporary, "-Duser.home=" + home, USE_LIBRARY);
            String out = Child.succeed(withMounts(jvm, options, temporary, home)).out;
            assertTrue(out.startsWith(RESULT), options + ": " + out);
        }
    }

    @Test
    void withNoUsableFolderTheErrorListsThemAndTheOverrideWorks() throws Exception {
        Path library = folder.resolve("library.so");
        try (InputStream packed = Net.class.getResourceAsStream("/" + LIBRARY)) {
            Files.copy(packed, library);
        }
        Path work = Files.createDirectory(folder.resolve("work"));
        Path[] unusable = {work, Paths.get("/var/tmp"), Paths.get("/dev/shm")};
        assumeTrue(Stream.of(unusable).noneMatch(hidden -> library.startsWith(hidden)), "the mounts would hide files");
        String classPath = Stream.of(System.getProperty("java.class.path").split(File.pathSeparator))
            .map(entry -> new File(entry).getAbsolutePath()).collect(Collectors.joining(File.pathSeparator));
        for (String override : new String[] {"-Dunused", "-Dferrocaffe.library=" + library}) {
            ProcessBuilder jvm = Child.jvm("-cp", classPath, "-Djava.io.tmpdir=" + work + "/tmp",
                "-Duser.home=" + work + "/home", "-Duser.dir=" + work, "-Dferrocaffe.cache_dir=", override,
                USE_LIBRARY);
            String out = Child.succeed(withMounts(jvm, "noexec", unusable)).out;
            String[] expected = override.contains("library") ? new String[] {RESULT} : new String[] {
                work + "/tmp:", work + "/home/.cache/ferrocaffe:", "/var/tmp:", "/dev/shm:", "-Dferrocaffe.library",
            };
            Stream.of(expected).forEach(fragment -> assertTrue(out.contains(fragment), out));
        }
    }

    @Test
    void killsWhileUnpackingLeaveABoundedAmount() throws Exception {
        for (int kill = 0; kill < 4; kill++) {
            List<String> before = Arrays.asList(folder.toFile().list());
            Process process = unpackingInFolder(USE_LIBRARY).start();
            while (process.isAlive() && before.containsAll(Arrays.asList(folder.toFile().list()))) {
                Thread.sleep(1);
            }
            process.destroyForcibly().waitFor();
            assertTrue(folder.toFile().list().length <= 1, Arrays.toString(folder.toFile().list()));
            // Time passes between restarts.
            Stream.of(folder.toFile().listFiles()).forEach(left -> assertTrue(left.setLastModified(0)));
        }
        Child.succeed(unpackingInFolder(USE_LIBRARY));
        assertArrayEquals(new String[0], folder.toFile().list());
    }

    /** Symbol versions are checked where the release is linked, in scripts/portable.sh. */
    @Test
    void theLibraryNeedsNeitherLibstdcxxNorOpenMp() throws Exception {
        assumeTrue(Child.run(new ProcessBuilder("sh", "-c", "command -v ldd")).status == 0, "ldd is missing");
        Path library = folder.resolve("library.so");
        try (InputStream packed = Net.class.getResourceAsStream("/" + LIBRARY)) {
            Files.copy(packed, library);
        }
        String needs = Child.succeed(new ProcessBuilder("ldd", library.toString())).out;
        assertTrue(needs.contains("libc.so"), needs);
        assertFalse(Pattern.compile("libstdc|lib[gi]?omp|libcu").matcher(needs).find(), needs);
    }

    @Test
    void anUnsupportedSystemIsNamed() throws Exception {
        String out = Child.succeed(Child.jvm("-Dos.arch=riscv64", USE_LIBRARY)).out;
        Checks.assertNames(out, "no library for linux-riscv64",
            "linux-x86_64, linux-aarch64, windows-x86_64, macos-aarch64, macos-x86_64 and Android");
    }

    @Test
    void theJarIsANamedModuleOfJava8Classes() throws Exception {
        try (JarFile jar = new JarFile(coreJar().toFile())) {
            assertEquals("org.ferrocaffe", jar.getManifest().getMainAttributes().getValue("Automatic-Module-Name"));
            for (JarEntry entry : Collections.list(jar.entries())) {
                if (entry.getName().endsWith(".class")) {
                    try (InputStream bytes = jar.getInputStream(entry)) {
                        assertEquals(7, bytes.skip(7));
                        assertEquals(52, bytes.read(), entry.getName());
                    }
                }
            }
        }
        String version = System.getProperty("java.specification.version");
        assumeTrue(!version.startsWith("1.") && Integer.parseInt(version) >= 17, "the flag came with Java 17");
        Child child = Child.succeed(plainJava("--enable-native-access=org.ferrocaffe", "--module-path",
            coreJar().toString(), "--module", "org.ferrocaffe", "-version"));
        assertEquals("ferrocaffe " + Ferrocaffe.version() + "\n", child.out + child.err);
    }

    @Test
    void theJarRunsTheCommandsAndSnapshotsWhenTerminated() throws Exception {
        Child refused = Child.run(plainJava("-jar", coreJar().toString(), "trian"));
        assertTrue(refused.status != 0 && refused.err.contains("trian"), refused.err);

        Path log = folder.resolve("log");
        Path solver = Checks.write(folder.resolve("solver.prototxt"), Line.SOLVER
            + "solver_mode: CPU max_iter: 2000000000 display: 100000 snapshot_prefix: '" + folder + "/line'");
        Process process = plainJava("-jar", coreJar().toString(), "train", "-solver", solver.toString())
            .redirectErrorStream(true).redirectOutput(log.toFile()).start();
        try {
            Pattern caffesLine = Pattern.compile("I\\d{4} .*\\] Iteration 0 .*loss = 0.693.*");
            long deadline = System.nanoTime() + TimeUnit.MINUTES.toNanos(2);
            while (Files.readAllLines(log).stream().noneMatch(line -> caffesLine.matcher(line).matches())) {
                assertTrue(process.isAlive() && System.nanoTime() < deadline, Files.readAllLines(log).toString());
                Thread.sleep(20);
            }
            process.destroy();
            assertTrue(process.waitFor(2, TimeUnit.MINUTES));
        } finally {
            process.destroyForcibly();
        }
        assertEquals(1, folder.toFile().list((parent, name) -> name.endsWith(".solverstate")).length);
    }
}
