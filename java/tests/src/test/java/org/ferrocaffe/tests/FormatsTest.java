package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.caffe;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Labels;
import org.ferrocaffe.Layer;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.examples.Gain;
import org.ferrocaffe.internal.ScratchFolders;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Text in any encoding, forks' layers, and what is on disk after a JVM has ended. */
class FormatsTest {
    private static final int PASSES = 190;
    private static final int ROWS = 10;

    @TempDir
    Path folder;

    @Test
    void labelsAreValidTextOrAnError() throws IOException {
        String names = "tea\r\ncaf\u00e9\r\n";
        Path file = Files.write(folder.resolve("names.txt"), names.getBytes(StandardCharsets.UTF_16));
        assertEquals(Arrays.asList("tea", "caf\u00e9"), Labels.read(file));
        Files.write(file, names.getBytes(StandardCharsets.ISO_8859_1));
        Checks.assertNames(assertThrows(FileException.class, () -> Labels.read(file)).getMessage(),
            "names.txt:2: ", "not valid UTF-8");
    }

    /** Two layers whose names differ only in a byte that is not UTF-8. */
    private static byte[] twoLayers(int first, int second) {
        String layer = "layer { name: '%s' type: 'Bias' bottom: '%s' top: '%s' bias_param { filler { value: %d } } }\n";
        return ("# r\u00e9seau\ninput: 'x' input_shape { dim: 1 dim: 1 }\n"
            + String.format(layer, "caf\u00e8", "x", "y", first) + String.format(layer, "caf\u00e9", "y", "z", second))
            .getBytes(StandardCharsets.ISO_8859_1);
    }

    @Test
    void namesThatAreNotUtf8MatchTheirOwnWeights() throws IOException {
        Path trained = Files.write(folder.resolve("net.prototxt"), twoLayers(1, 10));
        try (Net net = Net.load(trained, Phase.TEST, Options.defaults());
            Model model = Model.load(twoLayers(0, 0), net.weightsAsBytes(), Options.defaults());
            Predictor predictor = model.newPredictor()) {
            assertArrayEquals(new float[] {11}, predictor.predict(Tensor.of(new float[1], 1, 1)).toArray());
        }
    }

    @Test
    void messagesKeepTheBytesOfNamesThatAreNotUtf8() throws IOException {
        Path text = Files.write(folder.resolve("net.prototxt"), twoLayers(1, 10));
        Path binary = folder.resolve("net.caffemodel");
        byte[] name = "caf\u00e9".getBytes(StandardCharsets.ISO_8859_1);
        caffe.NetParameter parsed = new caffe.NetParameter();
        caffe.ReadProtoFromTextFileOrDie(text.toString(), parsed);
        try (caffe.FloatNet net = new caffe.FloatNet(text.toString(), caffe.TEST)) {
            caffe.NetParameter trained = new caffe.NetParameter();
            net.ToProto(trained);
            for (caffe.NetParameter message : Arrays.asList(parsed, trained)) {
                BytePointer last = message.layer(message.layer_size() - 1).name();
                assertArrayEquals(name, last.getStringBytes());
                assertTrue(net.has_layer(last) && net.has_layer(last.getString()));
                caffe.WriteProtoToBinaryFile(message, binary.toString());
                String written = new String(Files.readAllBytes(binary), StandardCharsets.ISO_8859_1);
                assertTrue(written.contains((char) name.length + "caf\u00e9"), written);
            }
            assertArrayEquals(name, net.layer_names().get(2).getStringBytes());
        }
    }

    @Test
    void aRegisteredLayerIsNotAmongTheUnknownOnes() {
        Layer.register("Registered", Gain::new);
        String layers = "layer { name: 'a' type: 'Registered' registered_param { } }"
            + "layer { name: 'b' type: 'Region' region_param { classes: 2 } }";
        String message = assertThrows(DefinitionException.class,
            () -> Net.parse(layers, Phase.TEST, Options.defaults())).getMessage();
        Checks.assertNames(message, "no field \"registered_param\"", "unknown type 'Region'");
        assertFalse(message.contains("unknown type 'Registered'"), message);
    }

    /** Writes rows to a file, and exits without closing the net. */
    static final class Exporter {
        private Exporter() {}

        public static void main(String[] arguments) {
            Net net = Net.parse("input: ['x', 'y'] input_shape { dim: 10 dim: 1000 } input_shape { dim: 10 } layer {"
                + " type: 'HDF5Output' bottom: ['x', 'y'] hdf5_output_param { file_name: '" + arguments[0] + "' } }",
                Phase.TEST, Options.defaults());
            float[] labels = new float[ROWS];
            for (int pass = 0; pass < PASSES; pass++) {
                Arrays.fill(labels, pass);
                net.blob("y").write(labels);
                net.forward();
            }
            System.exit(0);
        }
    }

    @Test
    void hdf5OutputHoldsEveryPassAfterAnExitWithoutClose() throws Exception {
        String file = folder.resolve("out.h5").toString();
        Child.succeed(Child.jvm(Exporter.class.getName(), file));
        float[] expected = new float[PASSES * ROWS];
        for (int row = 0; row < expected.length; row++) {
            expected[row] = Math.floorDiv(row, ROWS);
        }
        String reader = "layer { type: 'HDF5Data' top: 'label' hdf5_data_param { source: '"
            + Checks.write(folder.resolve("list.txt"), file) + "' batch_size: " + expected.length + " } }";
        try (Net net = Net.parse(reader, Phase.TEST, Options.defaults())) {
            net.forward();
            assertArrayEquals(expected, net.blob("label").read());
        }
    }

    /** Fills a scratch folder, prints its name, and dies. */
    static final class Victim {
        private Victim() {}

        public static void main(String[] arguments) throws IOException {
            Path scratch = ScratchFolders.create(Paths.get(arguments[0]), "test");
            Files.createFile(scratch.resolve("data"));
            System.out.println(scratch);
            Runtime.getRuntime().halt(0);
        }
    }

    @Test
    void onlyTheScratchFoldersOfDeadProcessesAreRemoved() throws Exception {
        Path live = ScratchFolders.create(folder, "test");
        Path foreign = Files.createDirectory(folder.resolve("ferrocaffe-checkout"));
        ProcessBuilder victim = Child.jvm(Victim.class.getName(), folder.toString());
        Path dead = Paths.get(Child.succeed(victim).out.trim());
        assertTrue(Files.exists(dead.resolve("data")));
        Child.succeed(victim);
        assertTrue(!Files.exists(dead) && Files.exists(live) && Files.exists(foreign));
        ScratchFolders.remove(live);
        assertFalse(Files.exists(live));
    }
}
