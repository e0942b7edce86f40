package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assumptions.abort;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import org.ferrocaffe.Model;
import org.ferrocaffe.Tensor;

/** The sample model of five classes, with a batch of two and the probabilities that real Caffe gave it. */
final class Tiny {
    static final Path FOLDER = Paths.get("tests/data/inputs");
    static final Path PROTOTXT = FOLDER.resolve("clean.prototxt");
    static final Path WEIGHTS = FOLDER.resolve("clean.caffemodel");
    static final Path PHOTO = FOLDER.resolve("images/a.png");

    private static final int INPUT_SIZE = 2 * 3 * 8 * 8;

    final Tensor input;
    final Tensor expected;

    /** The file has a header, its length first, and then the two tensors in this order. */
    Tiny() throws IOException {
        ByteBuffer file = ByteBuffer.wrap(Files.readAllBytes(FOLDER.resolve("clean.safetensors")));
        file.order(ByteOrder.LITTLE_ENDIAN).position(Long.BYTES + (int) file.getLong(0));
        FloatBuffer values = file.asFloatBuffer();
        float[] pixels = new float[INPUT_SIZE];
        values.get(pixels);
        input = Tensor.of(pixels, 2, 3, 8, 8);
        expected = Tensor.of(values, 2, 5);
    }

    static Model load(Place place) {
        return Model.load(PROTOTXT, WEIGHTS, place.options());
    }

    static void assertMatches(Tensor expected, Tensor actual) {
        assertArrayEquals(expected.shape(), actual.shape());
        Checks.assertClose(expected.toArray(), actual.toArray(), 1e-5, "the tensor");
    }

    /** Skips the test on a runtime such as the bundle's. */
    static void needDesktopModule() {
        try {
            Class.forName("javax.imageio.ImageIO");
        } catch (ClassNotFoundException e) {
            abort("this Java runtime lacks java.desktop");
        }
    }
}
