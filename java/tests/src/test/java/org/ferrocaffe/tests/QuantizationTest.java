package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertClose;
import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.assertNames;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.concurrent.CancellationException;
import org.ferrocaffe.Device;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Model;
import org.ferrocaffe.Options;
import org.ferrocaffe.Precision;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.Quantization;
import org.ferrocaffe.QuantizationOptions;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Calibration, and models in int8. */
class QuantizationTest {
    private static final Path NET = Paths.get("tests/data/inputs/clean.prototxt");
    private static final Path WEIGHTS = Paths.get("tests/data/inputs/clean.caffemodel");

    @TempDir
    Path folder;

    private Path photos;
    private Path int8;
    private Preprocessing steps;

    @BeforeEach
    void fillTheFolder() throws IOException {
        photos = Files.createDirectory(folder.resolve("photos"));
        for (String name : new String[] {"baseline.jpg", "gray.bmp", "555.bmp"}) {
            Files.copy(Paths.get("tests/data/images/kinds", name), photos.resolve(name));
        }
        int8 = folder.resolve("int8.caffemodel");
        steps = Preprocessing.of(3, 8, 8).withMean(100).withScale(0.01f);
    }

    private float[] scores(Model model) {
        try (Predictor predictor = model.newPredictor()) {
            return predictor.predict(steps.apply(photos.resolve("baseline.jpg"))).toArray();
        }
    }

    @Test
    void theWeightsRunInInt8AndAgree() {
        try (Model exact = Model.load(NET, WEIGHTS)) {
            Quantization report = exact.quantize(steps, photos, int8);
            assertEquals(3, report.images());
            assertEquals(Arrays.asList("conv1", "fc1"), new ArrayList<>(report.layerErrors().keySet()));
            assertTrue(report.keptLayers().isEmpty() && report.agreement() == 1 && report.outputError() > 0);
            assertNames(report + report.toJson(), "2 of 2", "\"output_error\"");
            assertEquals(Precision.FP32, exact.precision());
            Options cpu = Options.defaults().withDevice(Device.cpu());
            try (Model small = Model.load(NET, int8, cpu.withPrecision(Precision.INT8));
                Model rounded = Model.load(NET, int8, cpu.withPrecision(Precision.FP32))) {
                assertEquals(Precision.INT8, small.precision());
                assertClose(scores(exact), scores(small), 0.05, "the scores");
                assertFalse(Arrays.equals(scores(rounded), scores(small)));
            }
        }
    }

    @Test
    void optionsApplyAndMistakesAreNamed() {
        QuantizationOptions options = QuantizationOptions.defaults();
        assertFails(IllegalArgumentException.class,
            () -> Model.load(NET, WEIGHTS, Options.defaults().withPrecision(Precision.INT8)), "calibration");
        assertFails(IllegalArgumentException.class, () -> options.withImages(0), "at least 1");
        assertFails(IllegalArgumentException.class, () -> options.withMaxError(Double.NaN), "at least 0");
        try (Model model = Model.load(NET, WEIGHTS)) {
            assertFails(FileException.class, () -> model.quantize(steps, folder.resolve("absent"), int8), "absent");
            assertFails(IllegalArgumentException.class,
                () -> model.quantize(steps, photos, int8, options.withMaxError(0)), "every layer");
            Thread.currentThread().interrupt();
            assertFails(CancellationException.class, () -> model.quantize(steps, photos, int8), "interrupted");
            assertTrue(Thread.interrupted());
            assertFalse(Files.exists(int8));
            Quantization report = model.quantize(steps, photos, int8, options.withImages(2).withKeptLayers("fc1"));
            assertEquals(2, report.images());
            assertEquals(Collections.singletonList("fc1"), report.keptLayers());
        }
    }
}
