package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertClose;
import static org.ferrocaffe.tests.Checks.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assumptions.abort;

import java.nio.FloatBuffer;
import java.util.Random;
import java.util.concurrent.Callable;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatSGDSolver;
import org.ferrocaffe.Device;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Precision;
import org.ferrocaffe.javacpp.Placement;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Skipped without a GPU. The JVM runs with {@code ferrocaffe.precision=fp32}. */
class GpuTest {
    private static final long SMALL_STACK = 256 << 10;

    /** When the GPU is chosen. */
    enum When {
        BEFORE_THE_NET, AFTER_THE_NET, ON_ANOTHER_THREAD;

        /** Must run on a thread that has never chosen a mode. */
        <T> T build(Callable<T> builder) throws Exception {
            if (this == BEFORE_THE_NET) {
                chooseGpu();
            }
            T built = builder.call();
            if (this == AFTER_THE_NET) {
                chooseGpu();
            } else if (this == ON_ANOTHER_THREAD) {
                Checks.onNewThread(0, When::chooseGpu);
            }
            return built;
        }

        private static Void chooseGpu() {
            Caffe.set_mode(Caffe.GPU);
            return null;
        }
    }

    @BeforeEach
    void needGpu() {
        try {
            Device.gpu(0).describe();
        } catch (DeviceException e) {
            assertNotEquals("1", System.getenv("FERROCAFFE_REQUIRE_GPU"), e.getMessage());
            abort(e.getMessage());
        }
    }

    @AfterEach
    void returnToTheCpu() {
        Caffe.set_mode(Caffe.CPU);
    }

    @ParameterizedTest
    @EnumSource
    void cifarGivesTheCpusResults(When when) throws Exception {
        // The first call, the one that records a graph and its replays take different paths.
        int calls = 5;
        Cifar cpu = new Cifar();
        float[] expectedLosses = new float[calls];
        for (int call = 0; call < calls; call++) {
            expectedLosses[call] = cpu.fillFromFewImages(call).forwardBackward();
        }

        Cifar gpu = Checks.onNewThread(SMALL_STACK, () -> {
            Cifar cifar = when.build(Cifar::new);
            for (int call = 0; call < calls; call++) {
                assertEquals(expectedLosses[call], cifar.fillFromFewImages(call).forwardBackward(), 1e-5);
            }
            assertEquals(Device.gpu(0), Placement.device(cifar.net));
            assertEquals(Precision.FP32, Placement.precision(cifar.net));
            return cifar;
        });

        for (String name : new String[] {"conv1", "pool1", "conv2", "pool3", "ip1", "prob"}) {
            assertClose(cpu.blob(name), gpu.blob(name), 1e-4, name);
        }
        assertArrayEquals(cpu.blob("accuracy"), gpu.blob("accuracy"), 1e-6f);
        for (int i = 0; i < cpu.net.params().size(); i++) {
            assertClose(cpu.gradients().get(i), gpu.gradients().get(i), 1e-3, "gradient " + i);
        }
    }

    @ParameterizedTest
    @EnumSource
    void lenetTrainsAsOnTheCpu(When when) throws Exception {
        Callable<FloatSGDSolver> lenet = () -> new FloatSGDSolver("examples/models/lenet_solver.prototxt");
        float[] expected = train(lenet.call());
        float[] actual = Checks.onNewThread(SMALL_STACK, () -> {
            FloatSGDSolver solver = when.build(lenet);
            float[] scores = train(solver);
            assertEquals(Device.gpu(0), Placement.device(solver.net()));
            return scores;
        });
        assertClose(expected, actual, 1e-3, "the scores of the last batch");
    }

    private static float[] train(FloatSGDSolver solver) {
        Random random = new Random(1);
        // The views are kept across passes, so they must notice what the GPU has seen.
        FloatPointer data = solver.net().blob_by_name("data").mutable_cpu_data();
        FloatPointer labels = solver.net().blob_by_name("label").mutable_cpu_data();
        FloatPointer scores = solver.net().blob_by_name("ip2").cpu_data();
        for (int step = 0; step < 8; step++) {
            for (long i = 0; i < data.limit(); i++) {
                data.put(i, random.nextFloat());
            }
            for (long i = 0; i < labels.limit(); i++) {
                labels.put(i, random.nextInt(10));
            }
            solver.Step(1);
        }
        return Checks.read(scores);
    }

    @Test
    void aNetFollowsTheModeBothWays() {
        FloatNet net = Line.floatNet();
        int[] modes = {Caffe.GPU, Caffe.CPU, Caffe.GPU, Caffe.CPU};
        for (int mode : modes) {
            Caffe.set_mode(mode);
            assertEquals(Line.LOSS, net.ForwardBackward(), 1e-6);
            assertEquals(mode == Caffe.GPU, Placement.device(net).isGpu());
        }
        assertEquals(modes.length * Line.GRADIENT[1], net.params().get(0).cpu_diff().get(1), 1e-6);
    }

    @Test
    void writesThroughAReadPointerAndABufferReachTheGpu() {
        Caffe.set_mode(Caffe.GPU);
        FloatNet net = Line.floatNet();
        FloatPointer weights = net.params().get(0).cpu_data();
        FloatPointer scores = net.blob_by_name("scores").cpu_data();
        FloatBuffer input = net.blob_by_name("x").mutable_cpu_data().asBuffer();
        for (int pass = 1; pass <= 4; pass++) {
            weights.put(0, pass);
            input.put(0, 10 * pass);
            net.Forward();
            assertEquals(10 * pass * pass, scores.get(0));
        }
    }

    @ParameterizedTest
    @EnumSource(names = "INT8", mode = EnumSource.Mode.EXCLUDE)
    void aNetOfOurOwnApiKeepsItsDeviceAndPrecision(Precision precision) {
        Caffe.set_mode(Caffe.CPU);
        try (Net net = Line.net(Options.defaults().withDevice(Device.gpu(0)).withPrecision(precision))) {
            assertEquals(Line.LOSS, precision == Precision.FP16 ? net.forward() : net.forwardBackward(), 1e-6);
            assertEquals(Device.gpu(0), net.device());
            boolean lacking = OnBestDevice.isOpenCl() && precision != Precision.FP16;
            assertEquals(lacking ? Precision.FP32 : precision, net.precision());
        }
    }

    @Test
    void aLabelOutOfRangeIsAnErrorAndTheGpuGoesOn() {
        try (Net net = Line.net(Options.defaults().withDevice(Device.gpu(0)))) {
            net.blob("label").write(new float[] {77});
            assertFails(IllegalArgumentException.class, net::forwardBackward, "loss", "77");
            net.blob("label").write(new float[] {0});
            assertEquals(Line.LOSS, net.forwardBackward(), 1e-6);
        }
    }

    @Test
    void theJvmKeepsItsSignalHandlers() {
        try (Net net = Line.net(Options.defaults().withDevice(Device.gpu(0)))) {
            // The interpreter learns of a division by zero through SIGFPE, which PoCL would take for itself.
            int zero = Math.round(net.forwardBackward() - Line.LOSS);
            assertFails(ArithmeticException.class, () -> assertEquals(0, 1 / zero), "zero");
        }
    }

    @Test
    void aGpuThatDoesNotExistIsAnError() {
        assertFails(DeviceException.class, () -> Caffe.SetDevice(999), "999");
    }
}
