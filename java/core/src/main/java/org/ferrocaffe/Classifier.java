package org.ferrocaffe;

import java.awt.image.BufferedImage;
import java.nio.file.Path;
import java.util.List;
import org.ferrocaffe.internal.NativeImageModel;
import org.ferrocaffe.internal.Resource;

/**
 * Names the likeliest classes of images, as {@code ferrocaffe classify} does.
 *
 * <p>It has a {@link Predictor} of its own, so calls from several threads take turns in the net. An image that cannot
 * be read throws a {@link FileException}, and the classifier stays usable.
 */
public final class Classifier implements AutoCloseable {
    private final NativeImageModel model;
    private final Preprocessing preprocessing;

    /**
     * Reads the scores from the model's only output or, among several, from the one whose name starts with "prob".
     *
     * @param labels a name for every class, or none at all
     * @throws IllegalArgumentException unless the model has one input and such an output
     * @throws FileException if that output depends on a layer that got no weights
     */
    public Classifier(Model model, Preprocessing preprocessing, List<String> labels) {
        this(model, preprocessing, labels, null);
    }

    /** Reads the scores from the blob with this name. */
    public Classifier(Model model, Preprocessing preprocessing, List<String> labels, String output) {
        this.model = model.newClassifier(preprocessing, labels, output);
        this.preprocessing = preprocessing;
    }

    /**
     * Returns the {@code count} likeliest classes of an image file, the likeliest first.
     *
     * @throws ShapeException unless the model gives a list of scores, with one for each label if there are labels
     */
    public List<Classification> classify(Path file, int count) {
        return classify(preprocessing.decode(file), count);
    }

    /** Does what {@link #classify(Path, int)} does, with the contents of the file. */
    public List<Classification> classify(byte[] file, int count) {
        return classify(preprocessing.decode(file), count);
    }

    /** Does what {@link #classify(Path, int)} does, with a decoded image. */
    public List<Classification> classify(BufferedImage image, int count) {
        return classify(Pixels.wrap(image), count);
    }

    private List<Classification> classify(Resource photo, int count) {
        try (Resource open = photo) {
            return model.classify(open, count, Classification::new);
        }
    }

    /** Frees the working memory. The model stays open. */
    @Override
    public void close() {
        model.close();
    }
}
