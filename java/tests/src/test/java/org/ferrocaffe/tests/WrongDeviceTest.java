package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.assertNames;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.File;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Collectors;
import java.util.zip.ZipEntry;
import java.util.zip.ZipOutputStream;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.ferrocaffe.Device;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.Doctor;
import org.ferrocaffe.KernelCache;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.OutOfMemoryException;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Precision;
import org.ferrocaffe.javacpp.Placement;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/** Drivers and cards that are wrong in one way each, in child JVMs on the {@link StandIns}. */
class WrongDeviceTest {
    @TempDir
    Path folder;

    private ProcessBuilder staged(Class<?> program, String fault, String... arguments) throws Exception {
        ProcessBuilder jvm = Child.jvm("-XX:TieredStopAtLevel=1", program.getName());
        jvm.command().addAll(Arrays.asList(arguments));
        return StandIns.stage(jvm, folder, fault);
    }

    private static Options onGpu(int index) {
        return Options.defaults().withDevice(Device.gpu(index));
    }

    /** The files of NVIDIA's that this JVM has mapped. */
    private static List<String> cudaFiles() throws IOException {
        return Files.readAllLines(Paths.get("/proc/self/maps")).stream()
            .filter(line -> line.matches(".*/lib(cuda|cudnn|cublas|nvrtc|nccl)[^/]*"))
            .map(line -> line.substring(line.indexOf('/'))).distinct().collect(Collectors.toList());
    }

    @ParameterizedTest
    @CsvSource({
        "absent, libcuda.so.1 was not found",
        "old, supports CUDA 11.8",
        "no_device, sees no card",
        "lacking, has no function cuGraphLaunch",
        "mismatch, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
    })
    void aDriverThatCannotStartIsAnExceptionAndTheCpuGoesOn(String fault, String cause) throws Exception {
        ProcessBuilder jvm = staged(ErrorsTest.AskForGpu.class, fault);
        if ("absent".equals(fault)) {
            assumeTrue(!new File("/dev/nvidiactl").exists(), "this host has a driver");
            jvm.environment().remove("LD_LIBRARY_PATH");
        } else if ("lacking".equals(fault)) {
            jvm.environment().put("LD_LIBRARY_PATH", StandIns.folder("lacking").toString());
        } else if ("old".equals(fault)) {
            jvm.environment().put("STAND_IN_CUDA", "11080");
        }
        String[] messages = Child.succeed(jvm).out.split("\n");
        assertEquals(4, messages.length);
        for (String message : messages) {
            assertNames(message, cause);
        }
    }

    /** Works on the CPU, then chooses GPU 1 on a small stack, and lets a pool build and run nets. */
    static final class ChooseTheSecondCard {
        public static void main(String[] args) throws Exception {
            FloatNet early = Line.floatNet();
            early.ForwardBackward();
            assertEquals(0, cudaFiles().size(), "CPU mode loaded CUDA");
            Checks.onNewThread(256 << 10, () -> {
                if ("before".equals(args[0])) {
                    Caffe.SetDevice(1);
                    Caffe.set_mode(Caffe.GPU);
                } else {
                    Caffe.set_mode(Caffe.GPU);
                    Caffe.SetDevice(1);
                }
                return null;
            });
            assertFalse(cudaFiles().isEmpty());
            CompletableFuture.runAsync(() -> {
                for (FloatNet net : new FloatNet[] {early, Line.floatNet()}) {
                    net.ForwardBackward();
                    assertEquals(Device.gpu(1), Placement.device(net));
                    assertEquals(Precision.TF32, Placement.precision(net));
                }
            }).get();
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"before", "after"})
    void aPoolFollowsTheChoiceOfTheSecondCardAndTheFirstIsNeverTouched(String when) throws Exception {
        String log = Child.succeed(staged(ChooseTheSecondCard.class, "", when)).err;
        assertEquals(2, log.split("Running on GPU 1: Stand-in 1, precision tf32", -1).length, log);
        List<String> events = Files.readAllLines(folder.resolve("events"));
        assertTrue(events.contains("card 1") && !events.contains("card 0"), events.toString());
    }

    /** The first card traps in its first kernel. */
    static final class Trap {
        public static void main(String[] args) {
            Net[] affected = {Line.net(onGpu(0)), Line.net(onGpu(0))};
            Net onCpu = Line.net(Options.defaults());
            String[] cause = {"GPU 0 had a fatal error", "CUDA_ERROR_LAUNCH_FAILED"};
            for (Net net : new Net[] {affected[0], affected[1], affected[0]}) {
                assertFails(DeviceException.class, net::forwardBackward, cause);
            }
            assertFails(DeviceException.class, () -> Line.net(onGpu(0)), cause);
            assertFails(DeviceException.class, () -> Caffe.SetDevice(0), cause);
            affected[0].close();
            assertEquals(Line.LOSS, onCpu.forwardBackward(), 1e-6);
            Line.net(onGpu(1)).forwardBackward();
        }
    }

    @Test
    void afterAFatalErrorTheCardsNetsNameTheFirstCauseAndOthersGoOn() throws Exception {
        Child.succeed(staged(Trap.class, "trap"));
    }

    /** The card has 256 MiB. */
    static final class RunOutOfMemory {
        public static void main(String[] args) {
            Net net = Net.parse("input: 'x' input_shape { dim: 400 dim: 262144 }"
                + "layer { name: 'y' type: 'Exp' bottom: 'x' top: 'y' }", Phase.TEST, onGpu(0));
            assertFails(OutOfMemoryException.class, net::forward, "GPU 0", "400 MiB are needed", "of 256 MiB are free");
            net.blob("x").reshape(4, 262144);
            net.forward();
            assertArrayEquals(new int[] {4, 262144}, net.blob("y").shape());
        }
    }

    @Test
    void runningOutOfMemoryGivesSizesAndASmallerBatchRuns() throws Exception {
        Child.succeed(staged(RunOutOfMemory.class, ""));
    }

    /** Prints where the libraries of GPU 0 came from, and if asked what the doctor finds. */
    static final class ShowLibraries {
        public static void main(String[] args) throws IOException {
            long before = KernelCache.info().entries();
            Line.net(Options.defaults()).forward();
            assertEquals(before, KernelCache.info().entries(), "CPU mode unpacked CUDA");
            Device.gpu(0).describe();
            System.out.println(args.length == 0 ? cudaFiles() : Doctor.defaults().run());
        }
    }

    private Path jarOf(String start) throws Exception {
        Path jar = folder.resolve(start + ".jar");
        try (ZipOutputStream out = new ZipOutputStream(Files.newOutputStream(jar))) {
            File generation = StandIns.folder("cuda12").toFile();
            for (File library : generation.listFiles((parent, name) -> name.startsWith(start))) {
                out.putNextEntry(new ZipEntry("org/bytedeco/cuda/linux-x86_64/" + library.getName()));
                Files.copy(library.toPath(), out);
            }
        }
        return jar;
    }

    @Test
    void librariesOnTheClassPathAreUnpackedWhenNeededAndMendedWhenDamaged() throws Exception {
        ProcessBuilder jvm = staged(ShowLibraries.class, "");
        jvm.command().addAll(jvm.command().size() - 1, Arrays.asList("-cp", String.join(File.pathSeparator,
            System.getProperty("java.class.path"), jarOf("libcu").toString(), jarOf("libnvrtc").toString())));
        jvm.environment().remove("FERROCAFFE_CUDA_PATH");
        Path libraries = folder.resolve("cache/libraries");
        for (int stale = 0; stale < 9; stale++) {
            File old = Files.createDirectories(libraries.resolve(String.format("%016x", stale))).toFile();
            assertTrue(new File(old, "libcudnn.so.9").createNewFile() && old.setLastModified(1000 * stale));
        }
        String first = Child.succeed(jvm).out;
        assertNames(first, libraries.toString(), "libcudnn_heuristic.so.9", "libcublasLt.so.12", "libnvrtc.so.12");
        assertEquals(8, libraries.toFile().list().length);

        Path compiler = Paths.get(first.replaceAll("(?s).*[ \\[](\\S*libnvrtc.so.12).*", "$1"));
        Files.write(compiler, new byte[(int) Files.size(compiler)]);
        jvm.command().add("doctor");
        Child mending = Child.succeed(jvm);
        assertNames(mending.out, "12.4 (" + compiler + ")", "Stand-in 0");
        assertEquals(2, mending.err.split("Unpacking", -1).length, mending.err);

        jvm.command().remove("doctor");
        Path file = Files.write(folder.resolve("file"), "no folder".getBytes(StandardCharsets.UTF_8));
        jvm.environment().put("FERROCAFFE_CACHE_DIR", file.toString());
        assertNames(Child.succeed(jvm).out, "ferrocaffe-cuda", "libnvrtc.so.12");
    }
}
