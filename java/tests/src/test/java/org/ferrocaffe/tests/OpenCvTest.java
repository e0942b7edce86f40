package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import org.ferrocaffe.Classification;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.Detection;
import org.ferrocaffe.Detector;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Labels;
import org.ferrocaffe.Model;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.examples.FromOpenCv;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** The code of docs/opencv.md, classifiers and detectors give the values that OpenCV 4 gave. */
class OpenCvTest {
    private static final Path PHOTOS = Paths.get("tests/data/photos");
    private static final Path CODES = PHOTOS.resolve("codes.jpg");
    /** Stored on its side. Upright, it is 24 wide and 32 high. */
    static final Path TURNED = PHOTOS.resolve("kinds/orientation_6.jpg");
    private static final Path SSD = Paths.get("tests/data/forks/small_ssd");
    private static final List<String> NO_LABELS = Collections.emptyList();
    private static final int SAMPLE_STEP = 997;

    @TempDir
    Path folder;

    private static float[] expected(String name) throws IOException {
        String[] words = Files.readAllLines(PHOTOS.resolve("opencv.txt")).stream().map(line -> line.split(" "))
            .filter(line -> line[0].equals(name)).findAny().orElseThrow(() -> new AssertionError(name));
        float[] values = new float[words.length - 1];
        for (int i = 0; i < values.length; i++) {
            values[i] = Float.parseFloat(words[i + 1]);
        }
        return values;
    }

    private static void assertBlob(String name, Tensor blob) throws IOException {
        float[] samples = new float[(blob.size() + SAMPLE_STEP - 1) / SAMPLE_STEP];
        for (int i = 0; i < samples.length; i++) {
            samples[i] = blob.buffer().get(i * SAMPLE_STEP);
        }
        assertArrayEquals(expected("blob_" + name), samples, 1e-6f, name);
    }

    private static void assertBoxes(float[] rows, List<Detection> found, int width, int height) {
        assertEquals(rows.length / 7, found.size());
        for (int i = 0; i < found.size(); i++) {
            Detection box = found.get(i);
            float[] row = Arrays.copyOfRange(rows, 7 * i + 1, 7 * i + 7);
            for (int side = 2; side < row.length; side++) {
                row[side] = Math.max(0, Math.min(1, row[side]));
            }
            assertArrayEquals(row, new float[] {box.index(), box.score(), box.left() / width, box.top() / height,
                box.right() / width, box.bottom() / height}, 1e-3f, box.toString());
        }
    }

    static Preprocessing centred(Model model) {
        return model.preprocessing().withMean(104, 117, 123).withScale(1f / 64);
    }

    static Model smallSsd(Place place) {
        return Model.load(SSD.resolve("net.prototxt"), SSD.resolve("weights.caffemodel"), place.options());
    }

    @Test
    void everyCodeBlockIsPartOfAnExample() throws IOException {
        assertTrue(GuideTest.pageOfExamples(Paths.get("docs/opencv.md")).contains("```java"));
    }

    @Test
    void preprocessingGivesTheBlobsOfBlobFromImage() throws IOException {
        for (Map.Entry<String, Tensor> blob : FromOpenCv.blobs(CODES, TURNED).entrySet()) {
            assertBlob(blob.getKey(), blob.getValue());
        }
        assertBlob("crop_upright", FromOpenCv.blobs(TURNED, TURNED).get("crop"));
    }

    @Test
    void predictionsAreThoseOfForward() throws IOException {
        assertArrayEquals(expected("prob_plain"), FromOpenCv.forward(Tiny.PROTOTXT, Tiny.WEIGHTS, CODES), 1e-5f);
        try (Model model = Tiny.load(Place.CPU); Predictor predictor = model.newPredictor()) {
            Tensor features = FromOpenCv.namedOutput(predictor, centred(model).apply(CODES));
            assertArrayEquals(expected("fc1_plain"), features.toArray(), 1e-4f);
            Tensor image = centred(model).withMeanFile(PHOTOS.resolve("mean.npy")).apply(CODES);
            assertArrayEquals(expected("prob_mean_image"), predictor.predict(image).toArray(), 1e-5f);
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void aClassifierNamesTheLikeliestClasses(Place place) throws IOException {
        Path names = Checks.write(folder.resolve("names.txt"), "a\r\nb b\r\nc\r\nd\r\ne\r\n");
        float[] scores = expected("prob_plain");
        try (Model model = Tiny.load(place)) {
            List<Classification> best = FromOpenCv.classify(model, centred(model), names, CODES);
            assertArrayEquals(Tensor.of(scores, 5).top(3), best.stream().mapToInt(Classification::index).toArray());
            for (Classification one : best) {
                assertEquals(scores[one.index()], one.score(), 1e-5);
                assertEquals(Arrays.asList("a", "b b", "c", "d", "e").get(one.index()), one.label());
            }
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void aDetectorGivesBoxesInTheUprightImage(Place place) throws IOException {
        try (Model model = smallSsd(place); Detector detector = new Detector(model, centred(model), NO_LABELS)) {
            assertBoxes(expected("small_ssd"), detector.detect(TURNED, 0), 24, 32);
            assertEquals(detector.detect(TURNED, 0).toString(),
                detector.detect(Files.readAllBytes(TURNED), 0).toString());
            assertTrue(detector.detect(TURNED, 2).isEmpty());
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void weChatsDetectorFindsTheCodes(Place place) throws IOException {
        Path trained = Paths.get(System.getenv().getOrDefault("FERROCAFFE_SHARED", "../shared"))
            .resolve("pretrained/wechat_qr_detect");
        assumeTrue(Files.isDirectory(trained) || "true".equals(System.getenv("CI")), "there is no " + trained);
        try (Model model = Model.load(trained.resolve("deploy.prototxt"), trained.resolve("weights.caffemodel"),
                place.options())) {
            Path picture = folder.resolve("marked.jpg");
            List<Detection> codes = FromOpenCv.detect(model, CODES, picture);
            assertBoxes(expected("codes"), codes, 880, 540);
            assertEquals("QR code", codes.get(0).label());

            Preprocessing unchanged = Preprocessing.of(3, 540, 880);
            int edge = (540 + Math.round(codes.get(0).top() + codes.get(0).bottom()) / 2) * 880
                + Math.round(codes.get(0).left()) + 1;
            assertEquals(230, unchanged.apply(picture).buffer().get(edge), 30, "the green of the box's left edge");

            Preprocessing cropping = model.preprocessing().withScale(1f / 255).withCrop();
            try (Detector detector = new Detector(model, cropping, NO_LABELS)) {
                assertBoxes(expected("codes_cropped"), detector.detect(CODES, 0), 880, 540);
                assertTrue(detector.detect(TURNED, 0.5f).isEmpty());
            }
        }
    }

    @Test
    void mistakesAreNamedAndDoNoHarm() throws IOException {
        Path text = Checks.write(folder.resolve("notes.jpg"), "not a photo");
        assertFails(FileException.class, () -> Labels.read(CODES), "codes.jpg", "binary");
        try (Model model = Tiny.load(Place.CPU);
                Classifier classifier = new Classifier(model, centred(model), NO_LABELS);
                Classifier mislabelled = new Classifier(model, centred(model), Arrays.asList("a", "b"));
                Classifier inner = new Classifier(model, centred(model), NO_LABELS, "pool1")) {
            assertFails(FileException.class, () -> classifier.classify(text, 1), "notes.jpg");
            Classification best = classifier.classify(Files.readAllBytes(CODES), 1).get(0);
            assertEquals(Integer.toString(best.index()), best.label());
            assertFails(ShapeException.class, () -> mislabelled.classify(CODES, 1), "2 labels", "5 classes");
            assertFails(ShapeException.class, () -> inner.classify(CODES, 1), "pool1");
            assertFails(IllegalArgumentException.class, () -> new Detector(model, centred(model), NO_LABELS),
                "prob", "DetectionOutput");
        }
        byte[] photo = Files.readAllBytes(TURNED);
        assertFails(IllegalArgumentException.class, () -> Detector.draw(photo, Collections.emptyList(), "doc"), "doc");
        assertFalse(Arrays.equals(photo, Detector.draw(photo, Collections.emptyList(), "png")));
    }
}
