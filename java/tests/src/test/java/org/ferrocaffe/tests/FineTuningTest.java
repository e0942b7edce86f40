package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.assertNames;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CancellationException;
import org.ferrocaffe.ClassScores;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.Detection;
import org.ferrocaffe.Detector;
import org.ferrocaffe.Evaluation;
import org.ferrocaffe.FileException;
import org.ferrocaffe.FineTuning;
import org.ferrocaffe.Labels;
import org.ferrocaffe.Model;
import org.ferrocaffe.Options;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.Solver;
import org.ferrocaffe.TrainingListener;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Fine-tuning, evaluation and the report of a solver. */
class FineTuningTest {
    private static final Path INPUTS = Paths.get("tests/data/inputs");
    private static final Path SSD = Paths.get("tests/data/forks/small_ssd");

    @TempDir
    Path folder;

    private static FineTuning tuning() {
        Preprocessing steps = Preprocessing.of(3, 8, 8).withMean(50).withScale(0.02f);
        return FineTuning.of(INPUTS.resolve("clean.prototxt"), INPUTS.resolve("clean.caffemodel"), steps);
    }

    /** Noise with a bright stripe, at the top in five photos and lower in ten. */
    private Path photos() throws IOException {
        Random random = new Random(1);
        for (int index = 0; index < 15; index++) {
            byte[] pixels = new byte[64];
            for (int at = 0; at < pixels.length; at++) {
                pixels[at] = (byte) (at / 16 == (index < 5 ? 0 : 2) ? 255 : random.nextInt(100));
            }
            Path own = Files.createDirectories(folder.resolve("photos").resolve(index < 5 ? "high" : "low"));
            Files.write(Checks.write(own.resolve(index + ".pgm"), "P5 8 8 255\n"), pixels, StandardOpenOption.APPEND);
        }
        return folder.resolve("photos");
    }

    private String read(String name) throws IOException {
        return new String(Files.readAllBytes(folder.resolve(name)), StandardCharsets.UTF_8);
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void theNewModelClassifiesItsPhotos(Place place) throws IOException {
        Path photos = photos();
        Path out = folder.resolve("new");
        Evaluation heldOut = tuning().withOptions(place.options()).run(photos, out).get();
        assertArrayEquals(new int[][] {{1, 0}, {0, 2}}, heldOut.confusion());
        Files.move(photos.resolve("low/5.pgm"), photos.resolve("high/5.pgm"));
        Checks.write(photos.resolve("low/broken.png"), "no image");
        List<String> labels = Labels.read(out.resolve("labels.txt"));
        try (Model model = Model.load(out.resolve("deploy.prototxt"), out.resolve("weights.caffemodel"));
            Classifier classifier = new Classifier(model, model.preprocessing(), labels)) {
            Evaluation all = classifier.evaluate(photos, 2);
            assertArrayEquals(new int[][] {{5, 1}, {0, 9}}, all.confusion());
            assertArrayEquals(new double[] {15, 14 / 15.0, 1, Double.NaN},
                new double[] {all.images(), all.accuracy(), all.topKAccuracy(), all.meanAveragePrecision()});
            ClassScores low = all.classes().get(1);
            assertEquals(Arrays.asList("low", 1, 9, 0.9, 1.0),
                Arrays.asList(low.label(), low.index(), low.count(), low.precision(), low.recall()));
            assertNames(all.failures().get(0), "broken.png");
            assertNames(all.toHtml(), "5.pgm", "data:image/jpeg");
            assertNames(all.toString(), "0.9333");
            assertEquals(15, new ObjectMapper().readTree(all.toJson()).get("images").asInt());
            Thread.currentThread().interrupt();
            assertFails(CancellationException.class, () -> classifier.evaluate(photos, 1), "interrupted");
            assertTrue(Thread.interrupted());
        }
        assertFails(FileException.class, () -> tuning().run(photos, out), "not empty");
    }

    @Test
    void settingsAndListenersReachTheTraining() throws IOException {
        List<Integer> iterations = new ArrayList<>();
        FineTuning tuning = tuning().withListener(new TrainingListener() {
            @Override
            public void beforeIteration(int iteration) {
                iterations.add(iteration);
            }
        });
        tuning = tuning.withEpochs(1).withBatchSize(5).withValidationShare(0).withMirror().withSeed(-1);
        tuning = tuning.withFrozenBody();
        assertFalse(tuning.withRateFactor(2).withOutput("fc1").run(photos(), folder.resolve("new")).isPresent());
        assertEquals(Arrays.asList(0, 1, 2), iterations);
        assertFails(IllegalArgumentException.class, () -> tuning().withValidationShare(1), "share");
    }

    @Test
    void aDetectorFindsItsOwnBestBox() throws IOException {
        Path photo = Files.copy(Paths.get("tests/data/photos/codes.jpg"), folder.resolve("codes.jpg"));
        try (Model model = Model.load(SSD.resolve("net.prototxt"), SSD.resolve("weights.caffemodel"));
            Detector detector = new Detector(model, model.preprocessing().withMean(117).withScale(1 / 64f),
                Collections.emptyList())) {
            Detection best = detector.detect(photo, 0).get(0);
            Checks.write(folder.resolve("codes.xml"), "<annotation><object><name>" + best.index() + "</name><bndbox>"
                + "<xmin>" + (best.left() + 1) + "</xmin><ymin>" + (best.top() + 1) + "</ymin><xmax>" + best.right()
                + "</xmax><ymax>" + best.bottom() + "</ymax></bndbox></object></annotation>");
            Evaluation evaluation = detector.evaluate(folder);
            assertEquals(1, evaluation.meanAveragePrecision());
            assertTrue(Double.isNaN(evaluation.accuracy()) && evaluation.confusion().length == 0);
        }
    }

    @Test
    void anSsdGetsTheAnnotatedClasses() throws IOException {
        Path photos = Files.createDirectory(folder.resolve("photos"));
        for (int index = 0; index < 5; index++) {
            Files.copy(Paths.get("tests/data/photos/codes.jpg"), photos.resolve(index + ".jpg"));
            Checks.write(photos.resolve(index + ".xml"), "<annotation><object><name>code</name><bndbox><xmin>20</xmin>"
                + "<ymin>20</ymin><xmax>200</xmax><ymax>200</ymax></bndbox></object></annotation>");
        }
        Path out = folder.resolve("new");
        try (Model model = Model.load(SSD.resolve("net.prototxt"), SSD.resolve("weights.caffemodel"))) {
            FineTuning tuning = FineTuning.of(SSD.resolve("net.prototxt"), SSD.resolve("weights.caffemodel"),
                model.preprocessing().withMean(117).withScale(1 / 64f));
            Evaluation heldOut = tuning.withEpochs(1).run(photos, out).get();
            assertTrue(heldOut.images() == 1 && heldOut.meanAveragePrecision() >= 0);
        }
        assertEquals(Arrays.asList("background", "code"), Labels.read(out.resolve("labels.txt")));
    }

    @Test
    void aSolverWritesItsReport() throws IOException {
        String definition = Line.SOLVER + " snapshot_after_train: false ";
        try (Solver solver = Solver.parse(definition, Options.defaults())) {
            solver.net().blob("x").write(Line.X);
            assertFails(FileException.class, () -> solver.writeReport(folder.resolve("absent/page.html")), "absent");
            solver.writeReport(folder.resolve("page.html"));
            assertNames(read("page.html"), ">Training<");
            solver.step(1);
            solver.step(2);
        }
        assertNames(read("page.html"), "Iteration</dt><dd>3<", "Training loss");
        assertFalse(read("page.html").contains("refresh"));
    }
}
