package org.ferrocaffe;

import java.awt.image.BufferedImage;
import java.nio.FloatBuffer;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/**
 * Names the likeliest classes of images, as {@code ferrocaffe classify} does.
 *
 * <p>It has a {@link Predictor} of its own, so calls from several threads take turns in the net. An image that cannot
 * be read throws a {@link FileException}, and the classifier stays usable.
 */
public final class Classifier implements AutoCloseable {
    private final ImageModel model;
    private final Preprocessing preprocessing;

    /**
     * Reads the scores from the model's only output or, among several, from the one whose name starts with "prob".
     *
     * @param labels a name for every class, or none at all
     * @throws IllegalArgumentException unless the model has one input and such an output
     * @throws FileException if that output depends on a layer that got no weights
     */
    public Classifier(Model model, Preprocessing preprocessing, List<String> labels) {
        this(model, preprocessing, labels, ImageModel.chooseOutput(model, name -> name.startsWith("prob"), "scores"));
    }

    /** Reads the scores from the blob with this name. */
    public Classifier(Model model, Preprocessing preprocessing, List<String> labels, String output) {
        this.model = new ImageModel(model.fitTo(preprocessing), labels, output);
        this.preprocessing = preprocessing;
    }

    /**
     * Returns the {@code count} likeliest classes of an image file, the likeliest first.
     *
     * @throws ShapeException unless the model gives a list of scores, with one for each label if there are labels
     */
    public List<Classification> classify(Path file, int count) {
        return classify(preprocessing.apply(file), count);
    }

    /** Does what {@link #classify(Path, int)} does, with the contents of the file. */
    public List<Classification> classify(byte[] file, int count) {
        return classify(preprocessing.apply(file), count);
    }

    /** Does what {@link #classify(Path, int)} does, with a decoded image. */
    public List<Classification> classify(BufferedImage image, int count) {
        return classify(preprocessing.apply(image), count);
    }

    private List<Classification> classify(Tensor image, int count) {
        Tensor scores = model.predict(image);
        if (Arrays.stream(scores.shape()).filter(length -> length != 1).count() > 1) {
            throw new ShapeException("'" + model.output + "' is a " + scores + ", not one score for each class");
        }
        if (model.labelCount() != 0 && model.labelCount() != scores.size()) {
            throw new ShapeException("there are " + model.labelCount() + " labels, but '" + model.output + "' has "
                + scores.size() + " classes");
        }
        FloatBuffer values = scores.buffer();
        List<Classification> best = new ArrayList<>();
        for (int index : scores.top(count)) {
            best.add(new Classification(index, model.label(index), values.get(index)));
        }
        return best;
    }

    /** Frees the working memory. The model stays open. */
    @Override
    public void close() {
        model.close();
    }
}
