package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.assertNames;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertNull;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.ObjectInputStream;
import java.io.ObjectOutputStream;
import java.nio.ByteBuffer;
import java.nio.file.FileSystem;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.stream.IntStream;
import java.util.zip.ZipEntry;
import java.util.zip.ZipOutputStream;
import org.ferrocaffe.ChannelOrder;
import org.ferrocaffe.Classification;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.Detection;
import org.ferrocaffe.Detector;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Model;
import org.ferrocaffe.Outcome;
import org.ferrocaffe.Photo;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.examples.FromOpenCv;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Photos in every form, many at a time, and the values that they give. */
class PhotosTest {
    /** Stored on its side. Upright, it is 24 wide and 32 high. */
    private static final Path TURNED = Paths.get("tests/data/photos/kinds/orientation_6.jpg");
    private static final Path SSD = Paths.get("tests/data/forks/small_ssd");
    private static final List<String> NO_LABELS = Collections.emptyList();

    @TempDir
    Path folder;

    /** Prints why the photo is refused, under the settings' limit and under its own. */
    static final class Limited {
        public static void main(String[] args) {
            Preprocessing steps = Preprocessing.of(3, 40, 40);
            assertFails(FileException.class, () -> steps.apply(TURNED), "limit of 767 pixels");
            System.out.print(steps.withMaxPixels(768).apply(TURNED).size());
        }
    }

    private static Photo noise(int seed) {
        byte[] pixels = new byte[3 * 10 * (5 + seed % 9)];
        new Random(seed).nextBytes(pixels);
        return Photo.of(ByteBuffer.wrap(pixels), 5 + seed % 9, 10, 30, ChannelOrder.BGR);
    }

    private static Preprocessing scaled(Model model) {
        return model.preprocessing().withMean(128).withScale(1f / 64);
    }

    private static Model smallSsd(Place place) {
        return Model.load(SSD.resolve("net.prototxt"), SSD.resolve("weights.caffemodel"), place.options());
    }

    private static void assertSameClasses(List<Classification> expected, List<Classification> actual) {
        assertEquals(expected.size(), actual.size());
        for (int i = 0; i < expected.size(); i++) {
            assertEquals(expected.get(i).label(), actual.get(i).label());
            assertEquals(expected.get(i).score(), actual.get(i).score(), 1e-5);
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void eachPhotoOfManyGetsItsOwnClassesOrItsOwnFailure(Place place) throws IOException {
        Path zip = folder.resolve("photos.zip");
        try (ZipOutputStream entries = new ZipOutputStream(Files.newOutputStream(zip))) {
            entries.putNextEntry(new ZipEntry("a.jpg"));
            Files.copy(TURNED, entries);
        }
        try (Model model = Tiny.load(place);
                Classifier classifier = new Classifier(model, scaled(model), NO_LABELS);
                FileSystem archive = FileSystems.newFileSystem(zip, (ClassLoader) null)) {
            List<Photo> photos = new ArrayList<>(Arrays.asList(Photo.of(archive.getPath("bad 0")),
                Photo.of(folder.resolve("bad 1")), Photo.of(new byte[9], "bad 2"), Photo.of(archive.getPath("a.jpg")),
                Photo.of(TURNED), Photo.of(Files.readAllBytes(Tiny.PHOTO))));
            IntStream.range(0, 150).mapToObj(PhotosTest::noise).forEach(photos::add);
            List<Outcome<Classification>> outcomes = classifier.classify(photos, 2);
            assertEquals(photos.size(), outcomes.size());
            for (int i = 0; i < 3; i++) {
                assertNames(assertInstanceOf(FileException.class, outcomes.get(i).failure()).getMessage(), "bad " + i);
                assertFails(FileException.class, outcomes.get(i)::get, "bad " + i);
            }
            assertArrayEquals(new int[] {32, 24}, new int[] {outcomes.get(3).height(), outcomes.get(3).width()});
            // Other threads make passes of their own meanwhile.
            IntStream.range(3, photos.size()).parallel().forEach(i -> {
                assertNull(outcomes.get(i).failure());
                assertSameClasses(classifier.classify(photos.get(i), 2), outcomes.get(i).get());
                assertSameClasses(classifier.classify(photos.subList(i - 2, i + 1), 2).get(2).get(),
                    outcomes.get(i).get());
            });
            List<String> lines = FromOpenCv.classifyAll(classifier, Arrays.asList(Tiny.PROTOTXT, TURNED));
            assertNames(lines.get(0), "clean.prototxt");
            assertEquals(outcomes.get(4).get().get(0).label(), lines.get(1));
            assertEquals(0, classifier.classify(Collections.<Photo>emptyList(), 2).size());
            assertFails(IllegalArgumentException.class, () -> classifier.classify(Arrays.asList(noise(1), null), 2));
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void eachPhotoOfManyGetsItsOwnBoxes(Place place) {
        try (Model model = smallSsd(place); Detector detector = new Detector(model, scaled(model), NO_LABELS)) {
            List<Photo> photos = Arrays.asList(noise(1), Photo.of(TURNED), noise(7), noise(3), Photo.of(Tiny.PHOTO));
            List<Outcome<Detection>> outcomes = detector.detect(photos, 0);
            for (int i = 0; i < photos.size(); i++) {
                List<Detection> alone = detector.detect(photos.get(i), 0);
                assertNotEquals(0, alone.size());
                assertEquals(alone.size(), outcomes.get(i).get().size());
                for (int row = 0; row < alone.size(); row++) {
                    assertArrayEquals(numbers(alone.get(row)), numbers(outcomes.get(i).get().get(row)), 1e-3f);
                }
            }
            assertEquals(detector.detect(Photo.of(ByteBuffer.allocate(1), 1, 1, 1, ChannelOrder.GRAY), 0.5f),
                FromOpenCv.detectIn(detector, ByteBuffer.allocateDirect(40), 2, 6, 20));
        }
    }

    private static float[] numbers(Detection box) {
        return new float[] {box.index(), box.score(), box.left(), box.top(), box.right(), box.bottom()};
    }

    @ParameterizedTest
    @EnumSource(ChannelOrder.class)
    void rawPixelsMayHaveAnyOrderStrideAndBuffer(ChannelOrder order) {
        String letters = order == ChannelOrder.GRAY ? "B" : order.name();
        int stride = 3 * letters.length() + 2;
        byte[] bytes = new byte[5 + stride + 3 * letters.length()];
        new Random(1).nextBytes(bytes);
        float[] expected = new float[3 * 2 * 3];
        for (int i = 0; i < expected.length; i++) {
            int offset = Math.max(0, letters.indexOf("BGR".charAt(i / 6)));
            expected[i] = bytes[5 + i / 3 % 2 * stride + i % 3 * letters.length() + offset] & 0xff;
        }
        ByteBuffer heap = ByteBuffer.wrap(bytes);
        for (ByteBuffer buffer : Arrays.asList(heap.asReadOnlyBuffer(), heap,
                ByteBuffer.allocateDirect(bytes.length).put(bytes))) {
            buffer.position(5);
            Photo photo = Photo.of(buffer, 2, 3, stride, order);
            assertFails(IllegalArgumentException.class, () -> Photo.of(buffer, 2, 3, stride + 1, order), "do not fit");
            assertFails(IllegalArgumentException.class, () -> Photo.of(buffer, 2, 3, 2, order), "stride of 2");
            assertFails(IllegalArgumentException.class, () -> Photo.of(buffer, 0, 3, stride, order), "0 rows");
            assertEquals(5, buffer.position());
            buffer.position(0);
            assertArrayEquals(expected, Preprocessing.of(3, 2, 3).apply(photo).toArray());
        }
    }

    @Test
    void resultsArePlainValues() throws Exception {
        Classification cat = new Classification(3, "cat", 0.5f);
        Detection box = new Detection(3, "cat", 0.5f, 1, 2, 30, 40);
        assertNotEquals(cat, new Classification(3, "cat", 0.25f));
        assertNotEquals(box, new Detection(3, "cat", 0.5f, 1, 2, 30, 41));
        ObjectMapper jackson = new ObjectMapper();
        assertEquals("{'index':3,'label':'cat','score':0.5}", jackson.writeValueAsString(cat).replace('"', '\''));
        assertEquals("{'index':3,'label':'cat','score':0.5,'left':1.0,'top':2.0,'right':30.0,'bottom':40.0}",
            jackson.writeValueAsString(box).replace('"', '\''));

        List<Object> values = new ArrayList<>(Arrays.asList(cat, box));
        try (Model model = smallSsd(Place.CPU); Detector detector = new Detector(model, scaled(model), NO_LABELS)) {
            List<Photo> photos = Arrays.asList(Photo.of(TURNED), Photo.of(new byte[0], "x"));
            assertEquals("[{'height':32,'width':24,'results':[],'error':null},{'height':0,'width':0,'results':[],"
                + "'error':'x: cannot decode the image: it is empty (0 bytes)'}]",
                jackson.writeValueAsString(detector.detect(photos, 2)).replace('"', '\''));
            assertNotEquals(detector.detect(photos, 2), detector.detect(photos, 0));
            values.addAll(detector.detect(photos, 0));
        }
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        try (ObjectOutputStream out = new ObjectOutputStream(bytes)) {
            out.writeObject(values);
        }
        Object copy = new ObjectInputStream(new ByteArrayInputStream(bytes.toByteArray())).readObject();
        assertEquals(values, copy);
        assertEquals(values.hashCode(), copy.hashCode());
    }

    @Test
    void aPhotoBeyondTheLimitOnPixelsIsRefused() throws Exception {
        Preprocessing steps = Preprocessing.of(3, 8, 8);
        assertFails(FileException.class, () -> steps.withMaxPixels(767).apply(TURNED), "orientation_6", "767 pixels");
        assertFails(FileException.class, () -> steps.withMaxPixels(49).apply(noise(0)), "5 x 10", "49 pixels");
        assertFails(IllegalArgumentException.class, () -> steps.withMaxPixels(0), "0 pixels");
        assertEquals("4800", Child.succeed(Child.jvm("-Dferrocaffe.max_pixels=767", Limited.class.getName())).out);
    }
}
