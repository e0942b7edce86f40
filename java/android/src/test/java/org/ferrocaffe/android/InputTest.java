package org.ferrocaffe.android;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import android.content.res.AssetManager;
import android.graphics.Bitmap;
import java.awt.image.BufferedImage;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import javax.imageio.ImageIO;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Model;
import org.ferrocaffe.Photo;
import org.ferrocaffe.Preprocessing;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

/** Bitmaps and assets, on stand-ins for Android's two classes. */
class InputTest {
    @TempDir
    Path folder;

    private Assets assets() {
        return Assets.of(new AssetManager(folder.toFile()));
    }

    private static void assertFails(Class<? extends Throwable> type, Executable action, String fragment) {
        String message = assertThrows(type, action).getMessage();
        assertTrue(message.contains(fragment), message);
    }

    private static Bitmap pixel(int colour, Bitmap.Config config) {
        return Bitmap.createBitmap(new int[] {colour}, 1, 1, config);
    }

    @Test
    void aBitmapGivesWhatItsPngGives() throws IOException {
        Random random = new Random(1);
        Bitmap.Config[] configs = {Bitmap.Config.ARGB_8888, Bitmap.Config.HARDWARE, Bitmap.Config.RGBA_F16, null};
        for (int round = 0; round < 24; round++) {
            int width = 1 + random.nextInt(40);
            int height = 1 + random.nextInt(40);
            int[] colours = random.ints(width * height).toArray();
            BufferedImage image = new BufferedImage(width, height, BufferedImage.TYPE_INT_ARGB);
            image.setRGB(0, 0, width, height, colours, 0, width);
            ImageIO.write(image, "png", folder.resolve("photo.png").toFile());

            Bitmap bitmap = Bitmap.createBitmap(colours, width, height, configs[round % configs.length]);
            Photo photo = Bitmaps.photo(bitmap);
            assertFalse(bitmap.isRecycled());
            bitmap.recycle();
            Preprocessing steps = Preprocessing.of(3, 1 + random.nextInt(30), 1 + random.nextInt(30));
            assertArrayEquals(steps.apply(assets().photo("photo.png")).toArray(), steps.apply(photo).toArray());
        }
    }

    @Test
    void aBitmapWithoutPixelsIsRefused() {
        Bitmap recycled = pixel(0, Bitmap.Config.ARGB_8888);
        recycled.recycle();
        Bitmap huge = Bitmap.createBitmap(new int[0], 32768, 16384, Bitmap.Config.RGB_565);
        assertFails(IllegalArgumentException.class, () -> Bitmaps.photo(null), "BitmapFactory");
        assertFails(IllegalArgumentException.class, () -> Bitmaps.photo(recycled), "recycled");
        assertFails(IllegalArgumentException.class, () -> Bitmaps.photo(pixel(0, Bitmap.Config.ALPHA_8)), "ALPHA_8");
        assertFails(IllegalArgumentException.class, () -> Bitmaps.photo(huge), "32768 x 16384");
    }

    @Test
    void aModelAndItsLabelsLoadFromAFolderOfAssets() throws IOException {
        App.writeAssets(folder.resolve("my net"));
        List<String> labels = assets().labels("my net/labels.txt");
        assertEquals(Arrays.asList("blue", "green", "red"), labels);
        try (Model model = assets().model("my net/deploy.prototxt", "my net/weights.caffemodel");
            Classifier classifier = new Classifier(model, model.preprocessing(), labels)) {
            Photo green = Bitmaps.photo(pixel(0xff10f020, Bitmap.Config.ARGB_8888));
            assertEquals("green", classifier.classify(green, 1).get(0).label());
        }
    }

    @Test
    void aMeanFileIsSubtracted() throws IOException {
        // A BlobProto of 1 x 3 x 1 x 1, with packed data.
        ByteBuffer blob = ByteBuffer.allocate(22).order(ByteOrder.LITTLE_ENDIAN);
        blob.put(new byte[] {8, 1, 16, 3, 24, 1, 32, 1, 42, 12}).putFloat(1).putFloat(2).putFloat(3);
        Files.write(folder.resolve("mean.binaryproto"), blob.array());
        Preprocessing steps = assets().withMeanFile(Preprocessing.of(3, 1, 1), "mean.binaryproto");
        assertArrayEquals(new float[] {0x30 - 1, 0x20 - 2, 0x10 - 3},
            steps.apply(Bitmaps.photo(pixel(0xff102030, Bitmap.Config.ARGB_8888))).toArray());
    }

    @Test
    void aMissingOrWrongAssetIsNamed() throws IOException {
        App.writeAssets(folder);
        assertFails(FileException.class, () -> assets().model("deploy.prototxt", "absent"), "the asset absent");
        assertFails(FileException.class, () -> assets().model("deploy.prototxt", "labels.txt"), "labels.txt");
        Photo text = assets().photo("labels.txt");
        assertFails(FileException.class, () -> Preprocessing.of(3, 1, 1).apply(text), "labels.txt");
    }
}
