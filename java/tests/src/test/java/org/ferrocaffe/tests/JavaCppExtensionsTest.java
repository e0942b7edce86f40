package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.read;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.FloatBuffer;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.TreeSet;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.BlobProtoVector;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.DB;
import org.bytedeco.javacpp.caffe.Datum;
import org.bytedeco.javacpp.caffe.FillerParameter;
import org.bytedeco.javacpp.caffe.FloatAdamSolver;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatBlobVector;
import org.bytedeco.javacpp.caffe.FloatDataTransformer;
import org.bytedeco.javacpp.caffe.FloatInnerProductLayer;
import org.bytedeco.javacpp.caffe.FloatLayer;
import org.bytedeco.javacpp.caffe.FloatLayerRegistry;
import org.bytedeco.javacpp.caffe.FloatLossLayer;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatNeuronLayer;
import org.bytedeco.javacpp.caffe.FloatReLULayer;
import org.bytedeco.javacpp.caffe.FloatSolver;
import org.bytedeco.javacpp.caffe.FloatSolverRegistry;
import org.bytedeco.javacpp.caffe.FloatXavierFiller;
import org.bytedeco.javacpp.caffe.LayerParameter;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.bytedeco.javacpp.caffe.StringVector;
import org.bytedeco.javacpp.caffe.TransformationParameter;
import org.bytedeco.javacpp.presets.caffe.ActionCallback;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.FileException;
import org.ferrocaffe.ShapeException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** What JavaCppPeerTest cannot ask of the real preset: hooks, random numbers, older members and refusals. */
class JavaCppExtensionsTest extends OnBestDevice {
    private static FloatNet.Callback logging(List<String> log, String point) {
        return new FloatNet.Callback() {
            @Override
            protected void run(int layer) {
                log.add(point + layer);
            }
        };
    }

    private static FloatSolver solver(String more) {
        FloatSolver solver = FloatSolverRegistry.CreateSolver(Line.parse(Line.SOLVER + more, new SolverParameter()));
        Line.feed(solver.net());
        return solver;
    }

    private static ActionCallback asking(int action) {
        return new ActionCallback() {
            @Override
            public int call() {
                return action;
            }
        };
    }

    @Test
    void hooksSurroundEveryLayerOfASolversPassesAndChangeNoValue() throws Exception {
        FloatSolver solver = solver("");
        List<String> log = new ArrayList<>();
        FloatNet.Callback first = logging(log, "f");
        solver.net().add_before_forward(first);
        solver.net().add_after_forward(logging(log, "F"));
        solver.net().add_before_backward(logging(log, "b"));
        solver.net().add_after_backward(logging(log, "B"));
        Checks.collectGarbage();
        solver.Step(1);
        assertEquals("f0 F0 f1 F1 f2 F2 b2 B2 b1 B1 b0 B0", String.join(" ", log));
        assertArrayEquals(Line.WEIGHTS_AFTER_ONE_STEP, read(solver.net().params().get(0).cpu_data()), 1e-6f);
        log.clear();
        assertEquals(Line.SECOND_LOSS, solver.net().ForwardFrom(1), 1e-6);
        assertEquals("f1 F1 f2 F2", String.join(" ", log));
        assertEquals(1, solver.net().after_backward().limit());
        assertSame(first, solver.net().before_forward().get(0));
    }

    @Test
    void aHookMayChangeBlobsAndWhatItThrowsLeavesTheNetUsable() {
        FloatNet net = Line.floatNet();
        RuntimeException[] toThrow = {new ArithmeticException()};
        net.add_after_forward(new FloatNet.Callback() {
            @Override
            protected void run(int layer) {
                if (toThrow[0] != null) {
                    throw toThrow[0];
                }
                if (layer == 1) {
                    net.blob_by_name("scores").mutable_cpu_data().put(0.25f, -0.25f);
                }
            }
        });
        assertSame(toThrow[0], assertThrows(ArithmeticException.class, net::ForwardBackward));
        toThrow[0] = null;
        assertEquals(Line.SECOND_LOSS, net.ForwardBackward(), 1e-6);
        net.Init(Line.parse(Line.NET, new NetParameter()));
        assertEquals(Line.SECOND_LOSS, net.ForwardBackward(), 1e-6);
        assertFails(IllegalStateException.class, () -> solver("").net().Init(new NetParameter()), "belongs");
    }

    @Test
    void anActionFunctionStopsOrSnapshots(@TempDir Path folder) {
        FloatSolver solver = solver("max_iter: 9 snapshot_after_train: false");
        solver.param().set_snapshot_prefix(folder.resolve("line") + "\0");
        solver.SetActionFunction(asking(caffe.SNAPSHOT));
        assertEquals(caffe.SNAPSHOT, solver.GetRequestedAction());
        solver.Step(1);
        solver.SetActionFunction(new ActionCallback(asking(caffe.STOP)));
        solver.Solve();
        assertEquals(2, solver.iter());
        solver.Restore(folder.resolve("line_iter_1.solverstate") + "\0");
        assertEquals(1, solver.iter());
        solver.SetActionFunction(asking(7));
        assertFails(IllegalArgumentException.class, () -> solver.Step(1), "7");

        solver.CheckSnapshotWritePermissions();
        solver.param().set_snapshot(5);
        solver.param().set_snapshot_prefix(folder.resolve("missing/line").toString());
        assertFails(FileException.class, solver::CheckSnapshotWritePermissions, "missing");
    }

    @Test
    void initStartsASolverAgainWithItsAlgorithmAndCallbacks() {
        SolverParameter param = Line.parse(Line.SOLVER, new SolverParameter());
        FloatSolver solver = new FloatAdamSolver(param);
        FloatSolver.Callback callback = new FloatSolver.Callback();
        solver.add_callback(callback);
        solver.Step(2);
        solver.Init(param);
        assertEquals("Adam 0", solver.type().getString() + " " + solver.iter());
        assertSame(callback, solver.callbacks().get(0));
    }

    @Test
    void aLayerAloneNeedsItsSetUpAndKeepsItsWeightsThroughAnother() {
        FloatLayer layer = new FloatInnerProductLayer(
            Line.parse("name: 'alone' inner_product_param { num_output: 1 bias_term: false }", new LayerParameter()));
        FloatBlobVector bottom = new FloatBlobVector(new FloatBlob());
        FloatBlobVector top = new FloatBlobVector(new FloatBlob());
        assertFails(IllegalStateException.class, () -> layer.Forward(bottom, top), "SetUp");
        assertFails(ShapeException.class, () -> layer.SetUp(bottom, top), "alone", "no shape");
        bottom.get(0).Reshape(new int[] {1, 2});
        assertFails(DefinitionException.class, () -> layer.SetUp(bottom, new FloatBlobVector()), "alone", "tops");
        layer.SetUp(bottom, top);
        FloatBlob weights = layer.blobs().get(0);
        layer.SetUp(bottom, top);
        weights.mutable_cpu_data().put(new float[] {3, 4});
        bottom.get(0).set_cpu_data(Line.X);
        layer.Forward(bottom, top);
        assertArrayEquals(new float[] {11}, read(top.get(0).cpu_data()));
        FloatBlob current = layer.blobs().get(0);
        layer.close();
        assertThrows(IllegalStateException.class, current::count);
    }

    @Test
    void aWrongTypeIsRefused() {
        LayerParameter relu = Line.parse("type: 'ReLU'", new LayerParameter());
        assertEquals("ReLU", new FloatNeuronLayer(new FloatReLULayer(relu)).type().getString());
        assertFails(ClassCastException.class, () -> new FloatLossLayer(new FloatLayer(relu)), "ReLU");
        assertFails(IllegalArgumentException.class, () -> new FloatLossLayer(relu), "ReLU");
        relu.set_type("Relu");
        assertFails(DefinitionException.class, () -> FloatLayerRegistry.CreateLayer(relu), "did you mean 'ReLU'");
        FillerParameter filler = new FillerParameter();
        assertFails(ClassCastException.class, () -> new FloatXavierFiller(caffe.GetFloatFiller(filler)), "constant");
        FloatDataTransformer transformer = new FloatDataTransformer(new TransformationParameter(), caffe.TEST);
        assertFails(IllegalArgumentException.class, () -> transformer.Transform(relu, new FloatBlob()), "Mat");
    }

    private static float[] draws(int seed) {
        Caffe.set_random_seed(seed);
        int count = 20000;
        float[] uniform = new float[count];
        float[] normal = new float[count];
        int[] outcomes = new int[count];
        FloatBlob xavier = new FloatBlob(new int[] {count / 100, 100});
        caffe.caffe_rng_uniform_float(count, 2, 4, uniform);
        caffe.caffe_rng_gaussian_float(count, 0, 1e-4f, normal);
        caffe.caffe_rng_bernoulli_float(count, 0.25f, outcomes);
        new FloatXavierFiller(new FillerParameter()).Fill(xavier);
        return new float[] {caffe.caffe_cpu_asum_float(count, uniform) / count / 3,
            caffe.caffe_cpu_dot_float(count, normal, normal) / count * 1e8f, IntStream.of(outcomes).sum() * 4f / count,
            xavier.sumsq_data() / count * 100, caffe.caffe_rng_rand()};
    }

    @Test
    void randomNumbersHaveTheirMomentsAndFollowTheSeed() {
        float[] moments = draws(1);
        assertArrayEquals(new float[] {1, 1, 1, 1}, Arrays.copyOf(moments, 4), 0.05f);
        assertArrayEquals(moments, draws(1));
        assertNotEquals(moments[4], draws(2)[4]);
    }

    @Test
    void mathChecksEveryLengthBeforeItWrites() {
        float[] many = new float[10000];
        caffe.caffe_set_float(many.length, Float.NaN, many);
        caffe.caffe_cpu_axpby_float(many.length, 1, new float[many.length], 0, many);
        caffe.caffe_add_scalar_float(many.length - 1, 1, many);
        assertFails(IllegalArgumentException.class, () -> caffe.caffe_copy_float(10000, new float[9999], many), "9999");
        assertFails(IllegalArgumentException.class, () -> caffe.caffe_scal_float(-1, 0, many), "-1");
        assertFails(IllegalArgumentException.class,
            () -> caffe.caffe_scal_float(1, 0, FloatBuffer.wrap(many).asReadOnlyBuffer()), "read-only");
        assertFails(IllegalArgumentException.class,
            () -> caffe.caffe_cpu_gemm_float(0, 111, 1, 1, 1, 1, many, many, 0, many), "111");
        assertFails(IllegalArgumentException.class,
            () -> caffe.caffe_cpu_gemv_float(111, 101, 100, 1, many, many, 0, many), "10100");
        assertEquals(9999, caffe.caffe_cpu_asum_float(many.length, many));
        FloatPointer blob = new FloatBlob(new int[] {2}).mutable_cpu_data();
        assertFails(IllegalArgumentException.class, () -> caffe.caffe_set_float(2, 0, blob.position(1)), "2 floats");
        assertThrows(IndexOutOfBoundsException.class, () -> caffe.caffe_memset(5, 0, blob));
    }

    @Test
    void serialisedBlobsGoThroughANetAsInTheOldestPresets() {
        FloatNet net = new FloatNet(Line.parse("input: 'x' input_shape { dim: 1 } "
            + "layer { name: 'abs' type: 'AbsVal' bottom: 'x' top: 'y' }", new NetParameter()), null);
        BlobProtoVector blobs = Line.parse("blobs { shape { dim: 2 } data: [-1, 2] }", new BlobProtoVector());
        assertTrue(blobs.ParseFromString(net.Forward(blobs.SerializeAsString().getString())));
        assertEquals("blobs { data: 1 data: 2 shape { dim: 2 } }", blobs.ShortDebugString().getString());
        blobs.add_blobs();
        assertFails(IllegalArgumentException.class, () -> net.Forward(blobs.SerializeAsString()), "2 blobs");
        assertFails(IllegalArgumentException.class, () -> new FloatNet(new NetParameter(), net), "set_solver_rank");
    }

    @Test
    void aStringArgumentGrowsToHoldAMessage() {
        Datum datum = Line.parse("label: 3 data: 'a\\000b'", new Datum());
        for (BytePointer wire : new BytePointer[] {new BytePointer(), new BytePointer(2), new BytePointer(99),
            new Datum().SerializeAsString()}) {
            Datum copy = new Datum();
            assertTrue(datum.SerializeToString(wire) && datum.AppendToString(wire) && copy.MergeFromString(wire));
            assertEquals(2 * datum.ByteSizeLong(), wire.limit());
            assertEquals("a\0b", copy.release_data().getString());
            assertEquals("label: 3", copy.ShortDebugString().getString());
            assertNull(copy.release_data());
        }
    }

    @Test
    void missingRequiredFieldsAreNamed() {
        NetParameter net = new NetParameter();
        net.add_layer().mutable_clip_param().set_min(0);
        assertFails(DefinitionException.class, net::CheckInitialized, "layer[0].clip_param.max");
        assertFalse(new NetParameter().ParseFromString(net.SerializePartialAsString()));
        assertTrue(new NetParameter().ParsePartialFromString(net.SerializePartialAsString()));
    }

    @Test
    void arraysAndIteratorsStayInBounds() {
        Datum array = new Datum(3L);
        array.position(2).set_label(7);
        assertEquals(0, array.position(0).label());
        assertEquals(7, array.getPointer(1).position(1).label());
        assertThrows(IndexOutOfBoundsException.class, () -> array.getPointer(3));
        StringVector words = new StringVector("a\0");
        assertEquals("a", words.begin().get().getString());
        assertThrows(IndexOutOfBoundsException.class, () -> words.end().get());
        assertFails(IllegalArgumentException.class, () -> words.erase(new StringVector("b").begin()), "another");
    }

    @Test
    void aPathEndsAtItsFirstNul(@TempDir Path folder) {
        String file = folder.resolve("file") + "\0ignored";
        FloatNet net = Line.floatNet();
        NetParameter stored = new NetParameter();
        net.ToProto(stored);
        caffe.WriteProtoToTextFile(stored, file);
        caffe.ReadNetParamsFromTextFileOrDie(file, stored);
        caffe.WriteProtoToBinaryFile(stored, file);
        caffe.ReadNetParamsFromBinaryFileOrDie(file, stored);
        assertTrue(caffe.ReadProtoFromBinaryFile(file, stored));
        net.CopyTrainedLayersFrom(file);
        net.ToHDF5(file);
        net.CopyTrainedLayersFromHDF5(new BytePointer(file));
        caffe.WriteProtoToTextFile(Line.parse(Line.SOLVER, new SolverParameter()), file);
        caffe.ReadSolverParamsFromTextFileOrDie(file, new SolverParameter());
        assertEquals("line", new FloatAdamSolver(file).net().name().getString());
        assertTrue(caffe.ReadImageToDatum(Tiny.PHOTO + "\0", 0, "png\0", new Datum()));
        try (DB database = caffe.GetDB("leveldb\0")) {
            database.Open(folder.resolve("db") + "\0", caffe.NEW);
        }
        assertEquals(new TreeSet<>(Arrays.asList("db", "file")), new TreeSet<>(Arrays.asList(folder.toFile().list())));
    }
}
