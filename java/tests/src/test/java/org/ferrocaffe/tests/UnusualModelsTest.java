package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Tiny.assertMatches;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.io.IOException;
import java.nio.FloatBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.Detector;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.Tensor;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Models whose weights are incomplete, whose input has no size, or that come from a fork. */
class UnusualModelsTest {
    private static final Path MODELS = Paths.get("tests/data/models");
    private static final Path SSD = Paths.get("tests/data/forks/small_ssd");
    private static final String TINY_SHAPE = "shape { dim: 2 dim: 3 dim: 8 dim: 8 }";
    private static final List<String> NO_LABELS = Collections.emptyList();

    private static String text(Path file) throws IOException {
        return new String(Files.readAllBytes(file), StandardCharsets.UTF_8);
    }

    private static Model load(String definition, Path weights, Options options) throws IOException {
        return Model.load(definition.getBytes(StandardCharsets.UTF_8), Files.readAllBytes(weights), options);
    }

    private static Map<String, Tensor> tensors(Path folder, String role) throws IOException {
        Map<String, Tensor> tensors = new LinkedHashMap<>();
        for (String line : Files.readAllLines(folder.resolve("case.txt"))) {
            String[] words = line.split(" ");
            float[] values = new float[words.length - 3];
            for (int index = 0; index < values.length; index++) {
                values[index] = Float.parseFloat(words[index + 3]);
            }
            if (role.equals(words[0])) {
                int[] shape = Arrays.stream(words[2].split("x")).mapToInt(Integer::parseInt).toArray();
                tensors.put(words[1], Tensor.of(values, shape));
            }
        }
        return tensors;
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void theyGiveTheReferencesOutputs(Place place) throws IOException {
        for (String name : new String[] {"shared_layer_name", "nvcaffe_batchnorm", "input_size_not_in_definition"}) {
            Path folder = MODELS.resolve(name);
            Map<String, Tensor> expected = tensors(folder, "output");
            try (Model model =
                    Model.load(folder.resolve("net.prototxt"), folder.resolve("net.caffemodel"), place.options());
                Predictor predictor = model.newPredictor()) {
                Map<String, Tensor> outputs = predictor.predict(tensors(folder, "input"));
                assertEquals(expected.keySet(), outputs.keySet());
                expected.forEach((blob, tensor) -> assertMatches(tensor, outputs.get(blob)));
                assertEquals(Collections.emptyList(), model.layersWithoutWeights());
            }
        }
    }

    @Test
    void layersOfOneNameHaveOneListOfParameters() {
        try (Net net = Net.load(MODELS.resolve("shared_layer_name/net.prototxt"), Phase.TEST, Options.defaults())) {
            assertEquals(2, net.parameters("tower").size());
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void theSizeComesWithTheTensor(Place place) throws IOException {
        Tiny tiny = new Tiny();
        String clean = text(Tiny.PROTOTXT);
        String[] definitions = {
            "input: 'data' " + clean.substring(clean.indexOf("layer {\n  name: \"conv1\"")),
            clean.replace(TINY_SHAPE, ""),
            clean.replace(TINY_SHAPE, "shape { }"),
            clean.replace(TINY_SHAPE, "shape { dim: [1, 1, 1, 1] }"),
            clean.replace(TINY_SHAPE, "shape { dim: [1, 3, 1, 1] }"),
            clean.replace(TINY_SHAPE, "shape { dim: [0, 0, 0, 0] }"),
            clean.replace(TINY_SHAPE, "shape { dim: [1, 3, -1, -1] }"),
        };
        for (String definition : definitions) {
            Model model = load(definition, Tiny.WEIGHTS, place.options());
            assertEquals(Arrays.asList("data"), model.inputNames());
            assertEquals(Arrays.asList("prob"), model.outputNames());
            assertEquals(Collections.emptyList(), model.layersWithoutWeights());
            assertEquals(place.device(), model.device());
            assertFails(ShapeException.class, model::preprocessing, "'data'", "Preprocessing.of");
            assertFails(ShapeException.class, () -> model.shape("prob"), "'data'");
            Predictor unused = model.newPredictor();
            unused.close();
            assertThrows(IllegalStateException.class, () -> unused.predict(tiny.input));
            try (Predictor first = model.newPredictor(); Predictor second = model.newPredictor()) {
                model.close();
                assertFails(ShapeException.class, () -> first.predict(Tensor.of(new float[48], 1, 3, 4, 4)),
                    "1x3x4x4", "'fc1'");
                assertMatches(tiny.expected, first.predict(tiny.input));
                assertMatches(tiny.expected.item(1), second.predict(tiny.input.item(1)));
            }
        }
        assertFails(DefinitionException.class,
            () -> load(definitions[1].replace("ReLU", "Relu"), Tiny.WEIGHTS, place.options()), "Relu");
    }

    @Test
    void classifiersAndDetectorsTakeTheSizeFromTheirPreprocessing() throws IOException {
        Options options = Options.defaults();
        try (Model clean = Model.load(Tiny.PROTOTXT, Tiny.WEIGHTS);
            Model open = load(text(Tiny.PROTOTXT).replace(TINY_SHAPE, ""), Tiny.WEIGHTS, options);
            Classifier expected = new Classifier(clean, clean.preprocessing(), NO_LABELS);
            Classifier actual = new Classifier(open, clean.preprocessing(), NO_LABELS)) {
            assertEquals(expected.classify(Tiny.PHOTO, 5).toString(), actual.classify(Tiny.PHOTO, 5).toString());
            assertArrayEquals(new int[] {1, 5}, open.shape("prob"));
        }
        String definition = text(SSD.resolve("net.prototxt"));
        Path weights = SSD.resolve("weights.caffemodel");
        Preprocessing preprocessing = Preprocessing.of(3, 11, 13).withScale(1f / 64);
        try (Model clean = load(definition, weights, options);
            Model open = load(definition.replace("[2, 3, 11, 13]", "[1, 1, 1, 1]"), weights, options);
            Detector expected = new Detector(clean, preprocessing, NO_LABELS);
            Detector actual = new Detector(open, preprocessing, NO_LABELS)) {
            assertEquals(expected.detect(Tiny.PHOTO, 0).toString(), actual.detect(Tiny.PHOTO, 0).toString());
        }
    }

    @Test
    void noAnswerComesFromALayerWithoutWeights() throws IOException {
        Tiny tiny = new Tiny();
        Map<String, Tensor> inputs = Collections.singletonMap("data", tiny.input);
        String renamed = text(Tiny.FOLDER.resolve("renamed_layer.prototxt"));
        for (String definition : new String[] {renamed, renamed.replace(TINY_SHAPE, "")}) {
            try (Model model = load(definition, Tiny.WEIGHTS, Options.defaults());
                Predictor predictor = model.newPredictor();
                Model whole = Model.load(Tiny.PROTOTXT, Tiny.WEIGHTS); Predictor reference = whole.newPredictor()) {
                assertEquals(Arrays.asList("fc1_new"), model.layersWithoutWeights());
                assertFails(FileException.class, () -> predictor.predict(tiny.input), "'prob'", "'fc1_new'");
                assertFails(FileException.class,
                    () -> predictor.predictInto(inputs, Collections.singletonMap("prob", FloatBuffer.allocate(10))),
                    "'fc1_new'");
                assertFails(FileException.class,
                    () -> new Classifier(model, whole.preprocessing(), NO_LABELS), "'fc1_new'");
                assertMatches(reference.predict(inputs, "pool1").get("pool1"),
                    predictor.predict(inputs, "pool1").get("pool1"));
            }
        }
        String detector = text(SSD.resolve("net.prototxt")).replace("name: \"features\"", "name: \"renamed\"");
        try (Model model = load(detector, SSD.resolve("weights.caffemodel"), Options.defaults())) {
            assertFails(FileException.class, () -> new Detector(model, model.preprocessing(), NO_LABELS), "'renamed'");
        }
    }

    @Test
    void aStatedConstantFillerStandsInForWeights() throws IOException {
        String sum = "layer { name: 'sum' type: 'InnerProduct' bottom: 'prob' top: 'sum'"
            + "  inner_product_param { num_output: 1 weight_filler { value: 3 } } }";
        try (Model model = load(text(Tiny.PROTOTXT) + sum, Tiny.WEIGHTS, Options.defaults());
            Predictor predictor = model.newPredictor()) {
            assertMatches(Tensor.of(new float[] {3, 3}, 2, 1), predictor.predict(new Tiny().input));
        }
    }
}
