package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Tiny.assertMatches;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.io.InputStream;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.FileSystem;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Precision;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.examples.Guide;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Models, predictors and tensors. */
class ModelTest {
    @TempDir
    Path folder;

    @ParameterizedTest
    @EnumSource(Place.class)
    void everySourceGivesCaffesAnswer(Place place) throws IOException {
        Tiny tiny = new Tiny();
        Options options = place.options();
        URI archive = URI.create("jar:" + folder.resolve("model.jar").toUri());
        try (FileSystem jar = FileSystems.newFileSystem(archive, Collections.singletonMap("create", "true"))) {
            Model[] models = {
                Tiny.load(place),
                Model.load(Files.readAllBytes(Tiny.PROTOTXT), Files.readAllBytes(Tiny.WEIGHTS), options),
                Guide.loadFromStreams(Tiny.PROTOTXT, Tiny.WEIGHTS, options),
                Model.load(Files.copy(Tiny.PROTOTXT, jar.getPath("net")), Files.copy(Tiny.WEIGHTS, jar.getPath("w")),
                    options),
                Model.load(Tiny.FOLDER.resolve("legacy_v1.prototxt"), Tiny.WEIGHTS, options),
            };
            for (Model loaded : models) {
                try (Model model = loaded; Predictor predictor = model.newPredictor()) {
                    assertEquals(place.device(), model.device());
                    assertEquals(Precision.FP32, model.precision());
                    assertEquals(Arrays.asList("data"), model.inputNames());
                    assertArrayEquals(new int[] {2, 5}, model.shape(model.outputNames().get(0)));
                    assertMatches(tiny.expected, predictor.predict(tiny.input));
                }
            }
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void threadsWithTheirOwnOrASharedPredictorGetTheirOwnAnswers(Place place) throws Exception {
        Tiny tiny = new Tiny();
        ExecutorService pool = Executors.newFixedThreadPool(8);
        try (Model model = Tiny.load(place); Predictor shared = model.newPredictor()) {
            List<Callable<Void>> tasks = new ArrayList<>();
            for (int seed = 0; seed < 8; seed++) {
                Random random = new Random(seed);
                tasks.add(() -> {
                    try (Predictor own = model.newPredictor()) {
                        for (int call = 0; call < 50; call++) {
                            int[] items = random.ints(1 + random.nextInt(3), 0, 2).toArray();
                            Predictor predictor = random.nextBoolean() ? own : shared;
                            assertMatches(batch(tiny.expected, items), predictor.predict(batch(tiny.input, items)));
                        }
                    }
                    return null;
                });
            }
            for (Future<Void> task : pool.invokeAll(tasks)) {
                task.get();
            }
        } finally {
            pool.shutdown();
        }
    }

    private static Tensor batch(Tensor source, int[] items) {
        return Tensor.concat(IntStream.of(items).mapToObj(source::item).collect(Collectors.toList()));
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void predictorsShareOneCopyOfTheWeights(Place place) throws Exception {
        Child.succeed(Child.jvm(MeasureSharing.class.getName(), place.device().isGpu() ? "GPU" : "CPU"));
    }

    /** Alone in its JVM, so that no other test's nets are counted. */
    static final class MeasureSharing {
        private static final long WEIGHT_BYTES = 2048 * 2048 * Float.BYTES;

        public static void main(String[] args) {
            Options options = Place.valueOf(args[0]).options();
            String definition = "input: 'x' input_shape { dim: 1 dim: 2048 }"
                + "layer { name: 'wide' type: 'InnerProduct' bottom: 'x' top: 'y'"
                + "  inner_product_param { num_output: 2048 weight_filler { value: 0.5 } } }";
            byte[] weights;
            try (Net net = Net.parse(definition, Phase.TEST, Options.defaults())) {
                weights = net.weightsAsBytes();
            }
            Tensor input = Tensor.of(new float[2048], 1, 2048);
            input.buffer().put(7, 4);
            List<Predictor> predictors = new ArrayList<>();
            long[] live = new long[9];
            try (Model model = Model.load(definition.getBytes(StandardCharsets.UTF_8), weights, options)) {
                assertTrue(live() >= WEIGHT_BYTES, live() + " bytes");
                for (int i = 0; i < live.length; i++) {
                    predictors.add(model.newPredictor());
                    assertEquals(2, predictors.get(i).predict(input).toArray()[9]);
                    live[i] = live();
                }
            }
            assertTrue(live[8] - live[0] < WEIGHT_BYTES, Arrays.toString(live));
            assertEquals(2, predictors.get(0).predict(input).toArray()[9]);
            predictors.forEach(Predictor::close);
            assertTrue(live() <= live[8] - WEIGHT_BYTES, live() + " bytes after " + live[8]);
        }

        private static long live() {
            return Ferrocaffe.liveHostBytes() + Ferrocaffe.liveDeviceBytes();
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void directBuffersOfEitherByteOrderKeepTheirPositions(Place place) throws IOException {
        Tiny tiny = new Tiny();
        try (Model model = Tiny.load(place); Predictor predictor = model.newPredictor()) {
            for (ByteOrder order : new ByteOrder[] {ByteOrder.BIG_ENDIAN, ByteOrder.LITTLE_ENDIAN}) {
                FloatBuffer input = ByteBuffer.allocateDirect(4096).order(order).asFloatBuffer();
                input.put(9).put(tiny.input.toArray()).flip().position(1);
                FloatBuffer output = ByteBuffer.allocateDirect(4096).order(order).asFloatBuffer().put(9);
                Map<String, Tensor> inputs = Collections.singletonMap("data", Tensor.of(input, 2, 3, 8, 8));
                Tensor result = predictor.predictInto(inputs, Collections.singletonMap("prob", output)).get("prob");
                assertMatches(tiny.expected, result);
                assertEquals(Arrays.asList(1, 1), Arrays.asList(input.position(), output.position()));
                assertEquals(9, output.get(0));
                assertEquals(result.toArray()[9], output.get(10));
            }
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void mistakesAreNamedAndLeaveThePredictorUsable(Place place) throws IOException {
        Tiny tiny = new Tiny();
        Map<String, Tensor> inputs = Collections.singletonMap("data", tiny.input);
        Model model = Tiny.load(place);
        Predictor predictor = model.newPredictor();
        assertFails(IllegalArgumentException.class, () -> predictor.predict(inputs, "probs"), "'probs'", "fc1");
        assertFails(IllegalArgumentException.class,
            () -> predictor.predict(Collections.singletonMap("image", tiny.input)), "[data]", "[image]");
        assertFails(ShapeException.class, () -> predictor.predict(Tensor.of(new float[64], 1, 1, 8, 8)), "conv1");
        assertFails(ShapeException.class,
            () -> predictor.predictInto(inputs, Collections.singletonMap("prob", FloatBuffer.allocate(9))), "10", "9");
        model.close();
        assertMatches(tiny.expected, predictor.predict(tiny.input));
        assertThrows(IllegalStateException.class, model::newPredictor);
        predictor.close();
        predictor.close();
        assertThrows(IllegalStateException.class, () -> predictor.predict(tiny.input));
    }

    @Test
    void badFilesGiveTypedExceptions() {
        Path folderOfInputs = Tiny.FOLDER;
        assertFails(FileException.class,
            () -> Model.load(Tiny.PROTOTXT, folderOfInputs.resolve("lfs_pointer.caffemodel")), "LFS");
        assertFails(FileException.class, () -> Model.load(folder.resolve("absent"), Tiny.WEIGHTS), "absent");
        assertFails(DefinitionException.class,
            () -> Model.load(folderOfInputs.resolve("misspelled_type.prototxt"), Tiny.WEIGHTS), "Relu");
        assertFails(ShapeException.class,
            () -> Model.load(folderOfInputs.resolve("shape_mismatch.prototxt"), Tiny.WEIGHTS), "fc1");
        assertFails(IllegalArgumentException.class,
            () -> Model.load((InputStream) null, null, Options.defaults()), "definition is null");
        try (Model model = Model.load(folderOfInputs.resolve("renamed_layer.prototxt"), Tiny.WEIGHTS)) {
            assertEquals(Arrays.asList("fc1_new"), model.layersWithoutWeights());
        }
    }

    @Test
    void tensorsCheckTheirShapesAndRankTheirValues() {
        Tensor scores = Tensor.of(new float[] {1, Float.NaN, 3, -2, 3, 0}, 2, 3);
        assertArrayEquals(new int[] {2, 4, 0, 5, 3, 1}, scores.top(9));
        assertArrayEquals(new int[] {1, 2}, scores.item(1).top(2));
        assertThrows(IndexOutOfBoundsException.class, () -> scores.item(2));
        assertFails(ShapeException.class, () -> Tensor.of(new float[5], 2, 3), "5", "[2, 3]");
        assertFails(ShapeException.class, () -> Tensor.of(new float[6], -2, -3), "negative");
        assertFails(ShapeException.class, () -> Tensor.of(new float[0], 65536, 65536), "2^31");
        assertFails(ShapeException.class,
            () -> Tensor.concat(Arrays.asList(scores, Tensor.of(new float[2], 1, 2))), "[2, 3]", "[1, 2]");
    }
}
