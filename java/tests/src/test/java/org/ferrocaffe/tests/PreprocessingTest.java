package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Tiny.assertMatches;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.awt.image.BufferedImage;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Base64;
import java.util.Random;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.Tensor;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Images become what Caffe's ImageData layer makes of them. */
class PreprocessingTest {
    @TempDir
    Path folder;

    private Tensor imageData(Path image, String source, String transform) throws IOException {
        Path list = Checks.write(folder.resolve("list.txt"), image.toAbsolutePath() + " 0\n");
        String definition = "layer { name: 'in' type: 'ImageData' top: 'data' top: 'label'"
            + " image_data_param { source: '" + list + "' " + source + " } transform_param { " + transform + " } }";
        try (Net net = Net.parse(definition, Phase.TEST, Options.defaults())) {
            net.forward();
            return Tensor.of(net.blob("data").read(), net.blob("data").shape());
        }
    }

    @Test
    void aFileIsResizedCroppedAndNormalisedAsByTheDataLayer() throws IOException {
        Tensor expected = imageData(Tiny.PHOTO, "new_height: 13 new_width: 10",
            "crop_size: 7 mean_value: [104, 117, 123] scale: 0.5");
        Preprocessing steps = Preprocessing.of(3, 7, 7).withResize(13, 10).withMean(104, 117, 123).withScale(0.5f);
        assertMatches(expected, steps.apply(Tiny.PHOTO));
        assertMatches(expected, steps.apply(Files.readAllBytes(Tiny.PHOTO)));
        assertMatches(imageData(Tiny.PHOTO, "new_height: 5 new_width: 6 is_color: false", ""),
            Preprocessing.of(1, 5, 6).apply(Tiny.PHOTO));
    }

    @Test
    void aMeanImageIsCroppedWithTheImage() throws IOException {
        // A BlobProto: num 1, channels 3, height 9 and width 12, then each value as field 5.
        ByteBuffer blob = ByteBuffer.allocate(8 + 5 * 3 * 9 * 12).order(ByteOrder.LITTLE_ENDIAN);
        blob.put(new byte[] {8, 1, 16, 3, 24, 9, 32, 12});
        Random random = new Random(1);
        while (blob.hasRemaining()) {
            blob.put((byte) 45).putFloat(255 * random.nextFloat());
        }
        Path mean = Files.write(folder.resolve("mean.binaryproto"), blob.array());
        Preprocessing steps = Preprocessing.of(3, 6, 6).withMeanFile(mean);
        assertMatches(imageData(Tiny.PHOTO, "new_height: 9 new_width: 12", "crop_size: 6 mean_file: '" + mean + "'"),
            steps.apply(Tiny.PHOTO));

        float[] means = new float[3];
        for (int index = 0; index < 3 * 9 * 12; index++) {
            means[index / (9 * 12)] += blob.getFloat(9 + 5 * index) / (9 * 12);
        }
        assertMatches(steps.withMean(means).withResize(8, 8).apply(Tiny.PHOTO),
            steps.withResize(8, 8).apply(Tiny.PHOTO));
        Preprocessing larger = Preprocessing.of(3, 10, 10);
        assertMatches(larger.withMean(means).apply(Tiny.PHOTO), larger.withMeanFile(mean).apply(Tiny.PHOTO));
    }

    @Test
    void rgbOrderAppliesBeforeTheMeanAndTheScale() {
        // A pixel of blue 30, green 20 and red 10, as a PNG file.
        byte[] pixel = Base64.getDecoder().decode(
            "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGPgEpEDAABoAD1UCKP3AAAAAElFTkSuQmCC");
        assertArrayEquals(new float[] {30, 20, 10}, Preprocessing.of(3, 1, 1).apply(pixel).toArray());
        assertArrayEquals(new float[] {9, 36, 108},
            Preprocessing.of(3, 1, 1).withRgbOrder().withMean(1, 2, 3).withScale(1, 2, 4).apply(pixel).toArray());
    }

    @Test
    void aBufferedImageGivesWhatItsFileGives() throws IOException {
        Tiny.needDesktopModule();
        int[] types = {
            BufferedImage.TYPE_INT_RGB, BufferedImage.TYPE_3BYTE_BGR, BufferedImage.TYPE_INT_ARGB,
            BufferedImage.TYPE_BYTE_GRAY, BufferedImage.TYPE_USHORT_GRAY, BufferedImage.TYPE_BYTE_INDEXED,
        };
        for (int type : types) {
            BufferedImage image = new BufferedImage(17, 11, type);
            image.setRGB(0, 0, 17, 11, new Random(type).ints(17 * 11).toArray(), 0, 17);
            Path file = folder.resolve(type + ".png");
            Png.write(image, file);
            for (int channels = 1; channels <= 3; channels += 2) {
                Preprocessing steps = Preprocessing.of(channels, 6, 9).withResize(8, 20);
                // The PNG decoder makes grey by a rule of its own.
                assertArrayEquals(steps.apply(file).toArray(), steps.apply(image).toArray(), channels == 1 ? 1 : 0,
                    "type " + type + ", channels " + channels);
            }
        }
    }

    @Test
    void mistakesAreNamed() {
        Preprocessing steps = Preprocessing.of(3, 8, 8);
        assertFails(ShapeException.class, () -> Preprocessing.of(2, 8, 8), "1 or 3");
        assertFails(ShapeException.class, () -> steps.withResize(7, 9), "8x8", "7x9");
        assertFails(ShapeException.class, () -> steps.withResize(1 << 20, 1 << 20), "limit of 2147483647");
        assertFails(IllegalArgumentException.class, () -> steps.withMean(1, 2), "2 values", "3 channels");
        assertFails(FileException.class, () -> steps.apply(Tiny.PROTOTXT), "clean.prototxt");
        assertFails(FileException.class, () -> steps.apply(folder.resolve("absent.png")), "absent.png");
    }
}
