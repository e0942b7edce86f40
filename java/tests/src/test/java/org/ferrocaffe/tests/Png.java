package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertTrue;

import java.awt.image.BufferedImage;
import java.io.IOException;
import java.nio.file.Path;
import javax.imageio.ImageIO;

/** Apart from the tests, since a class with this call cannot even be loaded without {@code java.desktop}. */
final class Png {
    private Png() {}

    static void write(BufferedImage image, Path file) throws IOException {
        assertTrue(ImageIO.write(image, "png", file.toFile()));
    }
}
