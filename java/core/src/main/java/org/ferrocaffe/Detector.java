package org.ferrocaffe;

import java.awt.image.BufferedImage;
import java.nio.file.Path;
import java.util.Collections;
import java.util.List;
import java.util.Locale;
import java.util.stream.IntStream;
import org.ferrocaffe.internal.Evaluations;
import org.ferrocaffe.internal.NativeImageModel;
import org.ferrocaffe.internal.PhotoOps;

/**
 * Finds objects in images with a model that ends in a DetectionOutput layer, as {@code ferrocaffe detect} does.
 *
 * <p>It also runs YOLOv3, and two-stage models such as Faster R-CNN, whose second input is {@code im_info}. For those,
 * the preprocessing's size only bounds each image's shorter and longer side; the usual one is 600 x 1000.
 *
 * <p>It has a {@link Predictor} of its own, so calls from several threads take turns in the net. An image that cannot
 * be read throws a {@link FileException}, and the detector stays usable.
 */
public final class Detector implements AutoCloseable {
    private final NativeImageModel model;

    /**
     * Reads the one output that holds detections.
     *
     * @param labels the names by class, from the background on; any may be missing
     * @throws IllegalArgumentException unless the model has one image input and one such output
     * @throws FileException if that output depends on a layer that got no weights
     */
    public Detector(Model model, Preprocessing preprocessing, List<String> labels) {
        this(model, preprocessing, labels, null);
    }

    /** Reads the detections from the blob with this name. */
    public Detector(Model model, Preprocessing preprocessing, List<String> labels, String output) {
        this.model = model.newDetector(preprocessing, labels, output);
    }

    /** Returns the objects in an image file whose score is at least {@code threshold}, the best first. */
    public List<Detection> detect(Path file, float threshold) {
        return detect(Photo.of(file), threshold);
    }

    /** Does what {@link #detect(Path, float)} does, with the contents of the file. */
    public List<Detection> detect(byte[] file, float threshold) {
        return detect(Photo.of(file), threshold);
    }

    /** Does what {@link #detect(Path, float)} does, with a decoded image. */
    public List<Detection> detect(BufferedImage image, float threshold) {
        return detect(Pixels.wrap(image), threshold);
    }

    /** Does what {@link #detect(Path, float)} does, with a photo in any form. */
    public List<Detection> detect(Photo photo, float threshold) {
        return detect(Collections.singletonList(photo), threshold).get(0).get();
    }

    /**
     * Does what {@link #detect(Path, float)} does with any number of photos, which are decoded on several threads and
     * go through the net in batches. A photo that cannot be read fails only itself.
     *
     * @return an outcome for each photo, in their order
     */
    public List<Outcome<Detection>> detect(List<Photo> photos, float threshold) {
        PhotoBatch batch = new PhotoBatch(photos);
        return batch.outcomes(model.detect(batch, threshold), Detection::new);
    }

    /**
     * Measures it in one pass, as {@code ferrocaffe evaluate} does. A photo that cannot be read is left out, and named.
     *
     * @param folder has images, and their annotations in the format of PASCAL VOC
     * @throws java.util.concurrent.CancellationException if the thread is interrupted
     */
    public Evaluation evaluate(Path folder) {
        String name = Sources.localName(folder);
        return new Evaluation(Evaluations.get().ofDetector(model, name, Evaluation::checkNotInterrupted));
    }

    /**
     * Draws boxes, with their labels and scores, onto the upright image. It needs no {@code java.desktop} module.
     *
     * @param file the contents of the image file
     * @param format of the result: "jpg", "png", "bmp", "ppm", "tiff", "webp" or "gif"
     * @return the contents of the picture's file
     */
    public static byte[] draw(byte[] file, List<Detection> detections, String format) {
        int[] boxes = detections.stream().flatMapToInt(found -> IntStream.of(Math.round(found.left()),
            Math.round(found.top()), Math.round(found.right()), Math.round(found.bottom()), found.index())).toArray();
        String[] captions = detections.stream()
            .map(found -> String.format(Locale.ROOT, "%s %.2f", found.label(), found.score())).toArray(String[]::new);
        return PhotoOps.get().draw(file, boxes, captions, format);
    }

    /** Frees the working memory. The model stays open. */
    @Override
    public void close() {
        model.close();
    }
}
