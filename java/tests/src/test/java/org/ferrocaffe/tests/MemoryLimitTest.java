package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.io.OutputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Collections;
import java.util.function.Consumer;
import java.util.logging.Level;
import java.util.logging.Logger;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.BlobProto;
import org.bytedeco.javacpp.caffe.Cursor;
import org.bytedeco.javacpp.caffe.DB;
import org.bytedeco.javacpp.caffe.Datum;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.bytedeco.javacpp.caffe.Transaction;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.OutOfMemoryException;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.Solver;
import org.ferrocaffe.Tensor;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Under any limit on the address space, a call works or throws {@link OutOfMemoryException}. */
class MemoryLimitTest {
    private static final Logger LOGGER = Logger.getLogger("org.ferrocaffe");
    private static final Options CPU = Options.defaults();
    private static final int INPUTS = 2048;
    /** Its weights take 34 MiB, more than the allocator ever keeps at hand. */
    private static final String WIDE = "input: 'x' input_shape { dim: 1 dim: " + INPUTS + " } "
        + "layer { name: 'y' type: 'InnerProduct' bottom: 'x' top: 'y' loss_weight: 1 "
        + "inner_product_param { num_output: 4352 weight_filler { value: 1 } } }";

    private static Path files;
    /** A shell that sets this process's limit. It starts before there is one. */
    private static Process limiter;

    @TempDir
    Path folder;

    static final class Case {
        public static void main(String[] args) throws Exception {
            files = Paths.get(args[1]);
            String script = "while read bytes; do prlimit --pid $PPID --as=$bytes: && echo || exit; done";
            limiter = new ProcessBuilder("sh", "-c", script).start();
            LOGGER.setLevel(Level.WARNING);
            assertEquals(Line.LOSS, Line.floatNet().ForwardBackward(), 1e-6);
            MemoryLimitTest.class.getDeclaredMethod(args[0]).invoke(null);
            assertEquals(Line.LOSS, Line.floatNet().ForwardBackward(), 1e-6);
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"snapshots", "weights", "definitions", "sequences", "data"})
    void everyCallWorksOrThrows(String name) throws Exception {
        assumeTrue(Child.run(new ProcessBuilder("sh", "-c", "command -v prlimit")).status == 0, "prlimit is missing");
        Child.succeed(Child.withoutGpu(Child.jvm("-Xmx700m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1",
            "-XX:+DisableExplicitGC", "-XX:ErrorFile=" + folder.resolve("crash.log"), "-Dferrocaffe.threads=2",
            Case.class.getName(), name, folder.toString())));
    }

    private static void limit(String bytes) throws IOException {
        OutputStream orders = limiter.getOutputStream();
        orders.write((bytes + "\n").getBytes(StandardCharsets.US_ASCII));
        orders.flush();
        assertEquals('\n', limiter.getInputStream().read());
    }

    /** Calls with ever more room, from too little until it is enough. */
    private static void sweep(String what, Runnable call) throws IOException {
        for (long spare = 6; ; spare += 4 + spare / 4) {
            System.out.println(what + " with " + spare + " MiB to spare");
            limit(Long.toString((Checks.mebibytes("VmSize") + spare) << 20));
            try {
                call.run();
                assertTrue(spare > 6, what + " needs too little to test anything");
                return;
            } catch (OutOfMemoryException e) {
                assertTrue(spare < 1500, what + " never fits: " + e);
            } finally {
                limit("unlimited");
            }
        }
    }

    private static void sweepNet(String what, String definition, Consumer<Net> use) throws IOException {
        sweep(what, () -> {
            try (Net net = Net.parse(definition, Phase.TRAIN, CPU)) {
                use.accept(net);
            }
        });
    }

    private static float lastWeight(Net net) {
        float[] weights = net.parameters("y").get(0).read();
        return weights[weights.length - 1];
    }

    private static float[] ones(int count) {
        float[] ones = new float[count];
        Arrays.fill(ones, 1);
        return ones;
    }

    static void snapshots() throws IOException {
        for (String format : new String[] {"BINARYPROTO", "HDF5"}) {
            String definition = "base_lr: 0.25 momentum: 1 lr_policy: 'fixed' snapshot_format: " + format
                + " snapshot_prefix: '" + files.resolve("wide") + "' net_param { " + WIDE + " }";
            Path[] state = new Path[1];
            try (Solver solver = Solver.parse(definition, CPU)) {
                solver.net().blob("x").write(ones(INPUTS));
                sweep("a step", () -> solver.step(1));
                assertEquals(0.75, lastWeight(solver.net()), "a refused step changes nothing");
                sweep("a snapshot as " + format, () -> state[0] = solver.snapshot());
            }
            try (Solver solver = Solver.parse(definition, CPU)) {
                sweep("restoring from " + format, () -> {
                    assertEquals(0, solver.iteration());
                    assertEquals(0, solver.net().parameters("y").get(1).read()[0], "a refusal changes nothing");
                    solver.restore(state[0]);
                });
                solver.step(1);
                assertEquals(0.5, lastWeight(solver.net()), "the weights and the momentum are back");
            }
        }
    }

    static void weights() throws IOException {
        Path prototxt = Checks.write(files.resolve("wide.prototxt"), WIDE);
        Path caffemodel = files.resolve("wide.caffemodel");
        byte[][] bytes = new byte[1][];
        try (Net net = Net.parse(WIDE.replace("value: 1", "value: 2"), Phase.TEST, CPU)) {
            sweep("saving", () -> net.saveWeights(caffemodel));
            sweep("weights as bytes", () -> bytes[0] = net.weightsAsBytes());
        }
        try (Net net = Net.parse(WIDE, Phase.TEST, CPU)) {
            sweep("loading bytes", () -> net.loadWeights(bytes[0]));
            assertEquals(2, lastWeight(net));
        }
        Tensor input = Tensor.of(ones(INPUTS), 1, INPUTS);
        sweep("a prediction", () -> {
            try (Model model = Model.load(prototxt, caffemodel); Predictor predictor = model.newPredictor()) {
                assertEquals(2 * INPUTS, predictor.predict(input).toArray()[0]);
            }
        });
        NetParameter message = new NetParameter();
        sweep("reading a message", () -> caffe.ReadNetParamsFromBinaryFileOrDie(caffemodel.toString(), message));
        BlobProto stored = message.layer(1).blobs(0);
        try (FloatBlob blob = new FloatBlob()) {
            sweep("a blob from a message", () -> blob.FromProto(stored));
            sweep("a blob to a message", () -> blob.ToProto(new BlobProto()));
        }
    }

    static void definitions() throws IOException {
        StringBuilder chain = new StringBuilder("force_backward: true input: 'x' input_shape { dim: 1 }");
        for (int i = 0; i < 3000; i++) {
            chain.append("layer { name: 'p" + i + "' type: 'Bias' bottom: 'x' top: 'x' "
                + "bias_param { axis: 0 filler { value: 1 } } }");
        }
        sweepNet("many layers", chain.toString(), net -> {
            net.forward();
            assertEquals(3000, net.blob("x").read()[0]);
        });
        String values = String.join(",", Collections.nCopies(2_000_000, "3"));
        String parameter = "layer { name: 'y' type: 'Parameter' top: 'y' parameter_param { shape { dim: 2000000 } } "
            + "blobs { shape { dim: 2000000 } data: [" + values + "] } }";
        sweepNet("many values", parameter, net -> assertEquals(3, lastWeight(net)));
        sweep("many threads", () -> {
            try (Net net = Net.parse("input: 'x' input_shape { dim: 4000000 } "
                    + "layer { name: 'y' type: 'Exp' bottom: 'x' top: 'y' }", Phase.TEST, CPU.withThreads(32))) {
                net.forward();
                assertEquals(1, net.blob("y").read()[3_999_999]);
            }
        });
    }

    static void sequences() throws IOException {
        String lstm = "input: 'x' input_shape { dim: 1000 dim: 1 dim: 2 } "
            + "input: 'cont' input_shape { dim: 1000 dim: 1 } "
            + "layer { name: 'h' type: 'LSTM' bottom: 'x' bottom: 'cont' top: 'h' loss_weight: 1 "
            + "recurrent_param { num_output: 2 bias_filler { value: 100 } } }";
        Net[] built = new Net[1];
        sweep("building a long LSTM", () -> built[0] = Net.parse(lstm, Phase.TRAIN, CPU));
        try (Net net = built[0]) {
            sweep("its passes", () -> assertEquals(2000 * Math.tanh(1), net.forwardBackward(), 0.1));
        }
    }

    private static void sweepLayer(String type, String settings, float expected) throws IOException {
        sweepNet(type, "layer { name: 'in' type: '" + type + "' top: 'data' top: 'label' " + settings + " }", net -> {
            net.forward();
            assertEquals(expected, net.blob("data").read()[0]);
        });
    }

    static void data() throws IOException {
        byte[] header = "P5 6000 6000 255\n".getBytes(StandardCharsets.US_ASCII);
        byte[] file = new byte[header.length + 6000 * 6000];
        Arrays.fill(file, (byte) 7);
        System.arraycopy(header, 0, file, 0, header.length);
        Path image = Files.write(files.resolve("large.pgm"), file);
        sweep("a photo", () -> assertEquals(7, Preprocessing.of(1, 8, 8).apply(image).toArray()[0]));

        String crop = " transform_param { crop_size: 8 }";
        Path list = Files.write(files.resolve("list.txt"), Collections.nCopies(200_000, image + " 0"));
        sweepLayer("ImageData", "image_data_param { source: '" + list + "' batch_size: 1 is_color: false }" + crop, 7);

        Datum datum = new Datum();
        sweep("a datum", () -> assertTrue(caffe.ReadImageToDatum(image.toString(), 0, false, datum)));
        for (String backend : new String[] {"lmdb", "leveldb"}) {
            int[] attempts = new int[1];
            sweep("writing " + backend, () -> {
                try (DB db = caffe.GetDB(backend)) {
                    db.Open(files.resolve(backend + ++attempts[0]).toString(), caffe.NEW);
                    Transaction transaction = db.NewTransaction();
                    transaction.Put(new BytePointer("key"), datum.SerializeAsString());
                    transaction.Commit();
                }
            });
            String source = files.resolve(backend + attempts[0]).toString();
            sweep("a cursor on " + backend, () -> {
                try (DB db = caffe.GetDB(backend)) {
                    db.Open(source, caffe.READ);
                    try (Cursor cursor = db.NewCursor()) {
                        assertTrue(cursor.valid());
                    }
                }
            });
            sweepLayer("Data", "data_param { source: '" + source + "' batch_size: 1 }" + crop, 7);
        }

        Path rows = files.resolve("rows.h5");
        String output = "input: 'data' input_shape { dim: 9000 dim: 1024 } input: 'label' input_shape { dim: 9000 } "
            + "layer { name: 'out' type: 'HDF5Output' bottom: 'data' bottom: 'label' "
            + "hdf5_output_param { file_name: '" + rows + "' } }";
        sweepNet("HDF5Output", output, net -> {
            net.blob("data").write(ones(9000 * 1024));
            net.forward();
        });
        Path names = Checks.write(files.resolve("files.txt"), rows.toString());
        sweepLayer("HDF5Data", "hdf5_data_param { source: '" + names + "' batch_size: 1 }", 1);
    }
}
