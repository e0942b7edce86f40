package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.read;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.nio.FloatBuffer;
import java.util.Arrays;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.Datum;
import org.bytedeco.javacpp.caffe.DatumVector;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatMemoryDataLayer;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatSGDSolver;
import org.bytedeco.javacpp.caffe.FloatSolver;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.ferrocaffe.DeviceException;
import org.junit.jupiter.api.Test;

/** {@code set_cpu_data}, {@code set_gpu_data} and MemoryData. */
class LentMemoryTest extends OnBestDevice {
    private static final String DOUBLER = "layer { name: 'twice' type: 'Power' bottom: 'x' top: 'y' "
        + "power_param { scale: 2 } }";
    private static final String INPUT = "input: 'x' input_shape { dim: 2 } " + DOUBLER;
    static final String MEMORY = "layer { name: 'in' type: 'MemoryData' top: 'x' top: 'label' "
        + "transform_param { scale: 0.5 } memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 } }"
        + DOUBLER;

    private static float[] forward(FloatNet net) {
        net.Forward();
        return read(net.blob_by_name("y").cpu_data());
    }

    @Test
    void aBlobAndALentPointerActAsOneArray() {
        FloatNet net = netOf(INPUT);
        FloatPointer in = new FloatPointer(9f, 1f, 2f);
        FloatPointer out = new FloatPointer(2);
        net.blob_by_name("x").set_cpu_data(in.position(1));
        net.blob_by_name("y").set_cpu_data(out);
        in.position(0);
        net.Forward();
        assertArrayEquals(new float[] {2, 4}, read(out));

        net.blob_by_name("x").mutable_cpu_data().put(0, 5);
        in.put(2, 7);
        assertArrayEquals(new float[] {10, 14}, forward(net));
        assertArrayEquals(new float[] {9, 5, 7}, read(in));

        assertFails(IllegalArgumentException.class, () -> net.blob_by_name("x").set_cpu_data(in.position(2)), "2", "1");
        in.close();
        assertFails(IllegalStateException.class, net::Forward, "freed");
        net.blob_by_name("x").set_cpu_data(Line.X);
        assertArrayEquals(new float[] {2, 4}, forward(net));
    }

    @Test
    void lentWeightsAreUpdatedWhicheverWayTheyWereReached() {
        FloatNet net = Line.floatNet();
        FloatBuffer weights = FloatBuffer.allocate(4);
        net.layer_by_name("scores").blobs().get(0).set_cpu_data(weights);
        net.ForwardBackward();
        net.Update();
        assertArrayEquals(new float[] {0.5f, 1, -0.5f, -1}, weights.array(), 1e-6f);
        weights.put(0, 7);
        assertEquals(7, net.params().get(0).cpu_data().get(0));
    }

    @Test
    void whatTheCallerDropsWasCopiedOrRetained() throws InterruptedException {
        FloatNet[] nets = {netOf(INPUT), netOf(MEMORY), netOf(MEMORY), netOf(MEMORY)};
        float[] array = Line.X.clone();
        nets[0].blob_by_name("x").set_cpu_data(new FloatPointer(array));
        memoryOf(nets[1]).Reset(new FloatPointer(array), new FloatPointer(array), 2);
        memoryOf(nets[2]).Reset(FloatBuffer.wrap(Line.X.clone()), FloatBuffer.allocate(2), 2);
        memoryOf(nets[3]).Reset(array, array, 2);
        Arrays.fill(array, -1);
        Checks.collectGarbage();
        for (FloatNet net : nets) {
            // Freed memory would be handed out again here.
            new FloatPointer(array).put(0, -1);
            assertArrayEquals(new float[] {2, 4}, forward(net));
        }
    }

    private static FloatMemoryDataLayer memoryOf(FloatNet net) {
        return net.layer_by_name(FloatMemoryDataLayer.class, "in");
    }

    @Test
    void memoryDataWrapsAroundAndSeesLaterWrites() {
        FloatNet net = netOf(MEMORY);
        FloatMemoryDataLayer layer = memoryOf(net);
        assertFails(IllegalStateException.class, net::Forward, "Reset");
        FloatPointer data = new FloatPointer(1f, 2f, 3f, 4f, 5f);
        FloatPointer labels = new FloatPointer(6f, 7f, 8f, 9f);
        layer.Reset(data, labels, 4);
        assertArrayEquals(new float[] {2, 4}, forward(net));
        data.put(0, 10).put(3, 40);
        assertFails(IllegalArgumentException.class, () -> layer.Reset(data, labels, 3), "multiple");
        assertFails(IllegalArgumentException.class, () -> layer.Reset(data, labels, 6), "6", "5");
        assertArrayEquals(new float[] {6, 80}, forward(net));
        assertArrayEquals(new float[] {8, 9}, read(net.blob_by_name("label").cpu_data()));
        assertArrayEquals(new float[] {20, 4}, forward(net));

        layer.set_batch_size(4);
        layer.Reset(data, labels, 4);
        assertArrayEquals(new float[] {20, 4, 6, 80}, forward(net));
        data.close();
        assertFails(IllegalStateException.class, net::Forward, "freed");
        assertFails(ClassCastException.class, () -> new FloatMemoryDataLayer(net.layer_by_name("twice")), "Power");
    }

    @Test
    void aSolverFetchesEveryBatchOfItsSteps() {
        FloatSolver solver = new FloatSGDSolver(Line.parse("base_lr: 0 lr_policy: 'fixed' iter_size: 2 "
            + "test_iter: 2 test_interval: 1 net_param {" + MEMORY + "}", new SolverParameter()));
        FloatPointer data = new FloatPointer(1f, 2f, 3f, 4f, 5f, 6f, 7f, 8f, 9f, 10f);
        FloatNet[] nets = {solver.net(), solver.test_nets().get(0)};
        Arrays.asList(nets).forEach(net -> memoryOf(net).Reset(data, data, 10));
        solver.Step(2);
        for (FloatNet net : nets) {
            assertArrayEquals(new float[] {14, 16}, read(net.blob_by_name("y").cpu_data()));
        }
    }

    @Test
    void datumsAreTransformed() {
        DatumVector datums = new DatumVector();
        for (int value : new int[] {3, 4}) {
            Datum datum = Line.parse("channels: 1 height: 1 width: 1 label: 1" + value, new Datum());
            datum.add_float_data(value);
            datums.push_back(datum);
        }
        FloatNet net = netOf(MEMORY);
        memoryOf(net).AddDatumVector(datums);
        assertArrayEquals(new float[] {3, 4}, forward(net));
        assertArrayEquals(new float[] {13, 14}, read(net.blob_by_name("label").cpu_data()));
    }

    @Test
    void gpuPointersAreForBlobsAndNotForTheHost() {
        FloatBlob source = new FloatBlob(new int[] {2});
        source.set_cpu_data(Line.X);
        FloatNet net = netOf(INPUT);
        FloatBlob input = net.blob_by_name("x");
        assertFails(IllegalArgumentException.class, () -> input.set_gpu_data(source.cpu_data()), "gpu_data");
        if (!choose().isGpu()) {
            assertThrows(DeviceException.class, source::gpu_data);
            assertThrows(DeviceException.class, Caffe::DeviceQuery);
            assertEquals(-1, Caffe.FindDevice());
            return;
        }
        Caffe.DeviceQuery();
        if (isOpenCl()) {
            assertFails(DeviceException.class, source::gpu_data, "no pointers");
            return;
        }
        FloatPointer address = source.mutable_gpu_data();
        assertFails(IllegalStateException.class, () -> address.get(0), "GPU");
        assertFails(IllegalStateException.class, address::asBuffer, "GPU");
        input.set_gpu_data(address);
        assertArrayEquals(new float[] {2, 4}, forward(net));
        assertEquals(address.address(), input.gpu_data().address());

        FloatBlob longer = new FloatBlob(new int[] {3});
        longer.set_cpu_data(new float[] {0, 5, 6});
        input.set_gpu_data(longer.gpu_data().position(1));
        assertArrayEquals(new float[] {10, 12}, forward(net));
    }
}
