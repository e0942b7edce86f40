package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.assertNames;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.time.Duration;
import java.util.Arrays;
import org.ferrocaffe.Diagnosis;
import org.ferrocaffe.Doctor;
import org.ferrocaffe.KernelCache;
import org.ferrocaffe.Options;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/** The doctor and the cache, from Java and through {@code java -jar}. */
class DoctorTest {
    @TempDir
    Path folder;

    private ProcessBuilder jar(String property, String... words) throws Exception {
        Path core = Paths.get(Doctor.class.getProtectionDomain().getCodeSource().getLocation().toURI());
        ProcessBuilder command = new ProcessBuilder(Child.jvm().command().get(0), property, "-jar", core.toString());
        command.command().addAll(Arrays.asList(words));
        return Child.withoutGpu(command);
    }

    @Test
    void theJarChecksJniTooAndLeavesNoFile() throws Exception {
        String cache = "-Dferrocaffe.cache_dir=" + folder;
        assertNames(Child.succeed(jar(cache, "doctor", "--seed", "5")).out,
            "loaded the native library from the JAR", folder.toString(), "CPU kernels", "seed 5: healthy");
        assertArrayEquals(new String[0], folder.toFile().list((parent, name) -> name.startsWith("lib")));

        Child required = Child.run(jar(cache, "doctor", "--require-gpu", "--json"));
        assertEquals(1, required.status);
        assertNames(required.out, "\"healthy\": false", "\"subject\": \"NVIDIA driver\"");
    }

    @Test
    void aLibraryThatDoesNotLoadIsADiagnosis() throws Exception {
        String absent = "-Dferrocaffe.library=" + folder.resolve("absent.so");
        Child command = Child.run(jar(absent, "doctor", "--json"));
        assertEquals(1, command.status);
        assertNames(command.out, "\"healthy\": false", "\"subject\": \"JNI\"", "absent.so", "\"remedy\"");
        assertNames(Child.succeed(Child.jvm(absent, Diagnose.class.getName())).out, "JNI", "absent.so", "Remedy");
    }

    /** Prints the one problem that it expects, and with an argument goes on to run a net. */
    static final class Diagnose {
        public static void main(String[] args) {
            Diagnosis diagnosis = Doctor.defaults().withTimeout(Duration.ofSeconds(5)).run();
            assertFalse(diagnosis.isHealthy());
            assertEquals(1, diagnosis.problems().size(), diagnosis.toString());
            System.out.println(diagnosis.problems().get(0));
            if (args.length > 0) {
                assertEquals(Line.LOSS, Line.net(Options.defaults()).forwardBackward(), 1e-6);
            }
        }
    }

    @ParameterizedTest
    @CsvSource({"crash, the probe crashed", "hang, the probe hung for 5 s"})
    void aDriverThatCrashesOrHangsIsADiagnosisAndTheJvmGoesOn(String fault, String fate) throws Exception {
        ProcessBuilder jvm = StandIns.stage(Child.jvm(Diagnose.class.getName(), "and go on"), folder, fault);
        assertNames(Child.succeed(jvm).out, fate, "while loading the NVIDIA driver", "Remedy");
    }

    @Test
    void thisHostIsHealthy() {
        boolean gpu = "1".equals(System.getenv("FERROCAFFE_REQUIRE_GPU"));
        long start = System.nanoTime();
        Diagnosis diagnosis = Doctor.defaults().withGpuRequired(gpu).withSeed(3).run();
        System.out.println(diagnosis + " in " + Duration.ofNanos(System.nanoTime() - start).toMillis() + " ms");
        assertTrue(diagnosis.isHealthy(), diagnosis.toString());
        assertNames(diagnosis.toJson(), "\"healthy\": true", "at seed 3", gpu ? "GPU 0 kernels" : "CPU kernels");
        assertFails(IllegalArgumentException.class, () -> Doctor.defaults().withTimeout(Duration.ZERO), "timeout");
    }

    /** Clears a cache of one entry. */
    static final class ClearCache {
        public static void main(String[] args) {
            KernelCache before = KernelCache.info();
            assertEquals(Paths.get(args[0]), before.folder().get());
            assertEquals(1, before.entries());
            assertEquals(8192, before.bytes());
            assertEquals(before.bytes(), KernelCache.clear());
            assertEquals(0, KernelCache.info().entries());
        }
    }

    @Test
    void theCacheIsShownAndCleared() throws Exception {
        Path entry = Files.createDirectory(folder.resolve("kernels")).resolve("0123456789abcdef.bin");
        Files.write(entry, new byte[8192]);
        Child.succeed(Child.jvm("-Dferrocaffe.cache_dir=" + folder, ClearCache.class.getName(), folder.toString()));
        assertFalse(Files.exists(entry));
    }
}
