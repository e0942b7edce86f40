package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Tiny.assertMatches;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.ferrocaffe.Device;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.Solver;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.examples.Classify;
import org.ferrocaffe.examples.Guide;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The code of docs/java-api.md is that of the examples, and does what the page says. */
class GuideTest {
    @TempDir
    Path folder;

    @Test
    void everyCodeBlockIsPartOfAnExample() throws IOException {
        assertTrue(pageOfExamples(Paths.get("docs/java-api.md")).contains("ferrocaffe-core:" + Ferrocaffe.version()));
        pageOfExamples(Paths.get("docs/finetuning.md"));
    }

    /** Returns a page, all of whose code must be part of an example. */
    static String pageOfExamples(Path guide) throws IOException {
        assumeTrue(Files.exists(guide), "the bundle has no sources");
        StringBuilder examples = new StringBuilder();
        try (Stream<Path> files = Files.walk(Paths.get("examples"))) {
            for (Path file : files.filter(f -> f.toString().matches(".*\\.(java|scala)")).toArray(Path[]::new)) {
                examples.append(unindented(file));
            }
        }
        String page = unindented(guide);
        Matcher blocks = Pattern.compile("```(?:java|scala)\n(.*?)```", Pattern.DOTALL).matcher(page);
        int count = 0;
        for (; blocks.find(); count++) {
            assertTrue(examples.indexOf(blocks.group(1)) >= 0, blocks.group(1));
        }
        assertEquals(page.split("```").length / 2, count);
        return page;
    }

    private static String unindented(Path file) throws IOException {
        return Files.readAllLines(file).stream().map(String::trim).collect(Collectors.joining("\n", "", "\n"));
    }

    @Test
    void classifyPrintsTheLikeliestClasses() throws Exception {
        String printed = Child.succeed(Child.jvm(Classify.class.getName(), Tiny.PROTOTXT.toString(),
            Tiny.WEIGHTS.toString(), Tiny.PHOTO.toString())).out;
        try (Net net = Net.load(Tiny.PROTOTXT, Phase.TEST, Options.defaults())) {
            net.loadWeights(Tiny.WEIGHTS);
            net.blob("data").reshape(1, 3, 8, 8);
            net.blob("data").write(Preprocessing.of(3, 8, 8).withMean(104, 117, 123).apply(Tiny.PHOTO).toArray());
            net.forward();
            assertEquals(Arrays.toString(Tensor.of(net.blob("prob").read(), 5).top(5)), printed.trim());
        }
    }

    @Test
    void predictionsAreCaffes() throws IOException {
        Tiny tiny = new Tiny();
        Tensor first = tiny.input.item(0);
        float[] expected = tiny.expected.item(0).toArray();
        try (Model model = Guide.loadFromStreams(Tiny.PROTOTXT, Tiny.WEIGHTS, Guide.chooseDevice());
                Predictor predictor = model.newPredictor()) {
            assertEquals(Device.gpuCount() > 0, model.device().isGpu());
            float[] features = Guide.features(predictor, first.toArray());
            assertEquals(Math.log(expected[1] / expected[0]), features[1] - features[0], 1e-4);
            assertMatches(tiny.expected.item(0),
                Tensor.of(Guide.intoBuffer(predictor, Collections.singletonMap("data", first)), 1, 5));
            List<Tensor> results = Guide.inParallel(model,
                Collections.nCopies(4, Arrays.asList(first, tiny.input.item(1))));
            assertEquals(4, results.size());
            results.forEach(result -> assertMatches(tiny.expected, result));
        }
    }

    @Test
    void theBufferedImageIsPreparedLikeItsFile() throws IOException {
        Tiny.needDesktopModule();
        assertMatches(Preprocessing.of(3, 224, 224).withResize(256, 256).withMean(104, 117, 123).apply(Tiny.PHOTO),
            Guide.fromBufferedImage(Tiny.PHOTO));
    }

    @Test
    void trainingStopsAtTheLossItWanted() throws IOException {
        Path definition = Checks.write(folder.resolve("solver.prototxt"),
            Line.SOLVER + "snapshot_prefix: '" + folder.resolve("line") + "'");
        Path state = Guide.train(definition, Guide.chooseDevice(), Line.X);
        try (Solver solver = Solver.load(definition, Options.defaults())) {
            solver.restore(state);
            solver.net().blob("x").write(Line.X);
            assertEquals(0.01, solver.net().forward(), 0.001);
        }
    }

    @Test
    void theGainLayerMultiplies() {
        assertArrayEquals(new float[] {3, 6}, Guide.useGain(Guide.chooseDevice()));
    }
}
