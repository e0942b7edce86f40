package org.ferrocaffe;

import java.awt.image.BufferedImage;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.stream.IntStream;
import org.ferrocaffe.internal.PhotoOps;
import org.ferrocaffe.internal.Resource;

/**
 * Finds objects in images with a model that ends in a DetectionOutput layer, as {@code ferrocaffe detect} does.
 *
 * <p>It has a {@link Predictor} of its own, so calls from several threads take turns in the net. An image that cannot
 * be read throws a {@link FileException}, and the detector stays usable.
 */
public final class Detector implements AutoCloseable {
    /** Image, class, score, left, top, right, bottom. */
    private static final int ROW = 7;
    private static final String ROWS = "the rows of a DetectionOutput layer";

    private final ImageModel model;
    private final Preprocessing preprocessing;

    /**
     * Reads the one output that holds detections.
     *
     * @param labels the names by class, from the background on; any may be missing
     * @throws IllegalArgumentException unless the model has one input and one such output
     * @throws FileException if that output depends on a layer that got no weights
     */
    public Detector(Model model, Preprocessing preprocessing, List<String> labels) {
        this(model, preprocessing, labels,
            ImageModel.chooseOutput(model.fitTo(preprocessing), name -> isRows(model.shape(name)), ROWS));
    }

    /** Reads the detections from the blob with this name. */
    public Detector(Model model, Preprocessing preprocessing, List<String> labels, String output) {
        if (!isRows(model.fitTo(preprocessing).shape(output))) {
            throw new IllegalArgumentException("'" + output + "' has shape " + Arrays.toString(model.shape(output))
                + ", so it does not hold " + ROWS);
        }
        this.model = new ImageModel(model, labels, output);
        this.preprocessing = preprocessing;
    }

    private static boolean isRows(int[] shape) {
        return shape.length == 4 && shape[0] == 1 && shape[1] == 1 && shape[3] == ROW;
    }

    /** Returns the objects in an image file whose score is at least {@code threshold}, the best first. */
    public List<Detection> detect(Path file, float threshold) {
        return detect(preprocessing.decode(file), threshold);
    }

    /** Does what {@link #detect(Path, float)} does, with the contents of the file. */
    public List<Detection> detect(byte[] file, float threshold) {
        return detect(preprocessing.decode(file), threshold);
    }

    /** Does what {@link #detect(Path, float)} does, with a decoded image. */
    public List<Detection> detect(BufferedImage image, float threshold) {
        return detect(preprocessing.wrap(image), threshold);
    }

    private List<Detection> detect(Resource photo, float threshold) {
        int[] shape = PhotoOps.get().shape(photo);
        float[] rows = model.predict(preprocessing.consume(photo)).toArray();
        List<Detection> found = new ArrayList<>();
        for (int row = 0; row < rows.length; row += ROW) {
            if (rows[row + 2] >= threshold) {
                int index = (int) rows[row + 1];
                float[] corners = new float[4];
                for (int side = 0; side < corners.length; side++) {
                    corners[side] = preprocessing.inPhoto(shape, 1 - side % 2, rows[row + 3 + side]);
                }
                found.add(new Detection(new Classification(index, model.label(index), rows[row + 2]), corners));
            }
        }
        return found;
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
