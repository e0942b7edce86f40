package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Path;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class DemoTest {
    private static final String ITERATIONS = "300";

    @TempDir
    static Path folder;

    private static Child demo;

    /** Runs a short demo once, on a GPU if there is one, and returns its accuracy. */
    private static double trainedAccuracy() throws Exception {
        if (demo == null) {
            demo = Child.succeed(Child.jvm("org.ferrocaffe.examples.TrainLeNet", data(), weights(), ITERATIONS));
        }
        Matcher lastLine = Pattern.compile("\naccuracy (0\\.\\d{4})\n\\z").matcher(demo.out);
        assertTrue(lastLine.find(), demo.out);
        return Double.parseDouble(lastLine.group(1));
    }

    private static String data() {
        return Checks.folderOrSkip("FERROCAFFE_FASHION_MNIST").toString();
    }

    private static String weights() {
        return folder.resolve("lenet.caffemodel").toString();
    }

    @Test
    void itLearnsAndNamesItsDevice() throws Exception {
        assertTrue(trainedAccuracy() > 0.75, demo.out);
        assertTrue(demo.out.contains("images: GPU") || demo.out.contains("There is no usable GPU"), demo.out);
    }

    @Test
    void realCaffeGetsTheSameAccuracyFromItsWeights() throws Exception {
        Checks.realCaffe();
        double ours = trainedAccuracy();
        float theirs = Child.askRealCaffe("accuracy", "examples/models/lenet.prototxt", weights(), data())[0];
        // Rounding may tip an image or two of the 10,000.
        assertEquals(theirs, ours, 2.5e-4);
    }
}
