package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Tiny.assertMatches;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Model;
import org.ferrocaffe.Options;
import org.ferrocaffe.Preprocessing;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** No prediction is made from part of a picture. */
class TruncatedImageTest {
    @TempDir
    Path folder;

    @ParameterizedTest
    @ValueSource(strings = {"baseline.jpg", "progressive.jpg", "gamma.png"})
    void aFileIsRefusedOnlyIfPixelsAreMissing(String name) throws IOException {
        byte[] whole = Files.readAllBytes(Paths.get("tests/data/images/kinds", name));
        byte[] cut = Arrays.copyOf(whole, whole.length - 40);
        Path file = Files.write(folder.resolve(name), cut);
        try (Model model = Model.load(Tiny.PROTOTXT, Tiny.WEIGHTS, Options.defaults());
            Classifier classifier = new Classifier(model, model.preprocessing(), Arrays.asList("abcde".split("")))) {
            Preprocessing steps = model.preprocessing();
            assertFails(FileException.class, () -> steps.apply(cut), "truncated");
            assertFails(FileException.class, () -> classifier.classify(file, 1), name, "truncated");
            assertMatches(steps.apply(whole), steps.apply(Arrays.copyOf(whole, whole.length - 2)));
        }
    }
}
