package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatSGDSolver;
import org.bytedeco.javacpp.caffe.FloatSolver;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.FerrocaffeException;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.OutOfMemoryException;
import org.ferrocaffe.Phase;
import org.ferrocaffe.ShapeException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** What ends a process that runs Caffe. Each case runs in a child JVM, on a GPU if there is one. */
class SurvivalTest {
    private static final String IMAGE = "input: 'x' input_shape { dim: 1 dim: 4 dim: 5 dim: 5 } ";

    /** Runs the static method that the argument names, and then shows that a new net still works. */
    static final class Case {
        public static void main(String[] args) throws Exception {
            OnBestDevice.choose();
            SurvivalTest.class.getDeclaredMethod(args[0]).invoke(null);
            assertEquals(Line.LOSS, Line.floatNet().ForwardBackward(), 1e-6);
        }
    }

    private static ProcessBuilder child(String name) {
        return Child.jvm("-Xmx96m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Dferrocaffe.precision=fp32",
            Case.class.getName(), name);
    }

    @ParameterizedTest
    @ValueSource(strings = {"badInput", "unclosedNets"})
    void theProcessCarriesOn(String name) throws Exception {
        Child.succeed(child(name));
    }

    static void badInput() throws Exception {
        Checks.onNewThread(256 << 10, () -> {
            badFiles();
            badGeometry();
            badIndices();
            hugeBlobs();
            hugeScratch();
            deepText();
            return null;
        });
    }

    private static void badFiles() {
        String folder = "tests/data/inputs/";
        FloatNet net = new FloatNet(folder + "clean.prototxt", caffe.TEST);
        for (String name : new String[] {"empty", "truncated", "lfs_pointer", "absent"}) {
            String file = folder + name + ".caffemodel";
            assertFails(FerrocaffeException.class, () -> net.CopyTrainedLayersFrom(file), file);
        }
        for (String name : new String[] {"missing_bottom", "misspelled_type", "smart_quotes", "unknown_fork_field"}) {
            assertThrows(DefinitionException.class, () -> new FloatNet(folder + name + ".prototxt", caffe.TEST));
        }
        FloatSolver solver = new FloatSGDSolver(Line.parse(Line.SOLVER, new SolverParameter()));
        assertFails(FerrocaffeException.class, () -> solver.Restore(folder + "clean.caffemodel"), "solverstate");
        // A backward pass before any forward pass.
        Line.floatNet().Backward();
    }

    private static void badGeometry() {
        String[][] cases = {
            {"kernel_size: 3 stride: 0", "0"}, {"kernel_size: 9", "9"}, {"kernel_size: 1 group: 3", "3"},
        };
        for (String[] bad : cases) {
            assertFails(FerrocaffeException.class, () -> OnBestDevice.netOf(IMAGE + "layer { name: 'odd' bottom: 'x' "
                + "top: 'y' type: 'Convolution' convolution_param { num_output: 6 " + bad[0] + " } }"), "odd", bad[1]);
        }
    }

    private static void badIndices() {
        FloatNet embedding = OnBestDevice.netOf("input: 'label' input_shape { dim: 1 } layer { name: 'loss' "
            + "type: 'Embed' bottom: 'label' top: 'y' embed_param { input_dim: 2 num_output: 3 } }");
        for (FloatNet net : new FloatNet[] {Line.floatNet(), embedding}) {
            FloatPointer label = net.blob_by_name("label").mutable_cpu_data();
            for (int value : new int[] {77, -5, 1_000_000}) {
                label.put(0, value);
                assertFails(RuntimeException.class, net::ForwardBackward, "'loss'", Integer.toString(value));
            }
            label.put(0, 1);
            assertTrue(Float.isFinite(net.ForwardBackward()));
        }
    }

    private static void hugeBlobs() {
        assertFails(FerrocaffeException.class,
            () -> OnBestDevice.netOf("input: 'vast' input_shape { dim: 32768 dim: 65536 }"), "vast", "65536");
        FloatNet net = Line.floatNet();
        assertFails(ShapeException.class, () -> net.blob_by_name("x").Reshape(new int[] {1 << 30, 2}), "1073741824");
        assertEquals(Line.LOSS, net.ForwardBackward(), 1e-6);
    }

    /** Unrolled, the windows of this convolution would be more than 2^31 values. */
    private static void hugeScratch() {
        FloatNet net = OnBestDevice.netOf("input: 'x' input_shape { dim: 1 dim: 1 dim: 1531 dim: 1531 } "
            + "layer { name: 'y' type: 'Convolution' bottom: 'x' top: 'y' "
            + "convolution_param { num_output: 1 kernel_size: 32 weight_filler { value: 2 } } }");
        net.blob_by_name("x").mutable_cpu_data().put(1531 * 1531 - 1, 3);
        FloatBlob out = net.Forward().get(0);
        assertEquals(6, out.data_at(0, 0, 1499, 1499), 1e-3);
        assertEquals(36, out.sumsq_data(), 1e-2);
    }

    private static void deepText() {
        String nested = String.join("", Collections.nCopies(100_000, "layer { "));
        assertThrows(DefinitionException.class, () -> Net.parse(nested, Phase.TEST, Options.defaults()));
        StringBuilder chain = new StringBuilder("input: 'x' input_shape { dim: 1 }");
        for (int i = 0; i < 300; i++) {
            chain.append("layer { name: 'p" + i + "' type: 'Power' bottom: 'x' top: 'x' power_param { shift: 1 } }");
        }
        assertEquals(300, OnBestDevice.netOf(chain.toString()).Forward().get(0).cpu_data().get(0));
    }

    /** Each net holds 2 MiB or more, 4 GiB in all; both APIs take turns. */
    static void unclosedNets() throws IOException {
        String text = "input: 'x' input_shape { dim: 262144 } "
            + "layer { name: 'y' type: 'Power' bottom: 'x' top: 'y' power_param { shift: 1 } }";
        NetParameter param = Line.parse(text, new NetParameter());
        Options options = Options.defaults().withDevice(OnBestDevice.choose());
        float[] input = new float[262_144];
        long before = 0;
        for (int i = 0; i < 2000; i++) {
            input[0] = i;
            if (i % 8 == 0) {
                Net net = Net.parse(text, Phase.TEST, options);
                net.blob("x").write(input);
                net.forward();
                assertEquals(i + 1, net.blob("y").read()[0]);
            } else {
                FloatNet net = new FloatNet(param);
                net.blob_by_name("x").set_cpu_data(input);
                assertEquals(i + 1, net.Forward().get(0).cpu_data().get(0));
            }
            before = i == 1 ? Checks.mebibytes("VmRSS") : before;
            if (i % 50 == 49) {
                long growth = Checks.mebibytes("VmRSS") - before;
                assertTrue(growth < 1024, growth + " MiB more after " + i + " nets");
                long live = (Ferrocaffe.liveHostBytes() + Ferrocaffe.liveDeviceBytes()) >> 20;
                assertTrue(live > 0 && live < 1024, live + " MiB are live after " + i + " nets");
            }
        }
    }

    @Test
    void hostMemoryRunsOutAndASmallerBatchWorks() throws Exception {
        // CUDA reserves more address space than the limit allows.
        ProcessBuilder command = Child.withoutGpu(child("tooLargeABatch"));
        command.environment().remove("FERROCAFFE_REQUIRE_GPU");
        command.environment().put("MALLOC_ARENA_MAX", "2");
        command.environment().put("FERROCAFFE_THREADS", "2");
        command.command().addAll(0, Arrays.asList("sh", "-c", "ulimit -v 6000000 && exec \"$@\"", "sh"));
        Child.succeed(command);
    }

    @Test
    void gpuMemoryRunsOutAndASmallerBatchWorks() throws Exception {
        assumeTrue(Caffe.CheckDevice(0), "there is no GPU");
        assumeTrue(!OnBestDevice.isOpenCl() || System.getenv("POCL_MEMORY_LIMIT") != null, "the device may have 8 GB");
        Child.succeed(child("tooLargeABatch"));
    }

    /** On CUDA, blobs of 8 GB first take what there is. */
    static void tooLargeABatch() {
        List<FloatBlob> ballast = new ArrayList<>();
        boolean cuda = Caffe.mode() == Caffe.GPU && !OnBestDevice.isOpenCl();
        if (cuda) {
            assertThrows(OutOfMemoryException.class, () -> {
                while (ballast.size() < 1000) {
                    ballast.add(new FloatBlob(new int[] {2_000_000_000}));
                    ballast.get(ballast.size() - 1).mutable_gpu_data();
                }
            });
        }
        FloatNet net = OnBestDevice.netOf("input: 'x' input_shape { dim: 2000000 dim: 1000 } "
            + "layer { name: 'y' type: 'Power' bottom: 'x' top: 'y' power_param { shift: 1 } }");
        assertFails(OutOfMemoryException.class, net::Forward, cuda ? "7630 MiB" : "bytes");
        net.blob_by_name("x").Reshape(new int[] {2, 1000});
        assertEquals(2000, net.Forward().get(0).asum_data());
        ballast.forEach(FloatBlob::close);
    }
}
