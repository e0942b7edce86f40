package org.ferrocaffe;

import java.awt.image.BufferedImage;
import java.nio.file.Path;
import java.util.Collections;
import java.util.List;
import org.ferrocaffe.internal.Evaluations;
import org.ferrocaffe.internal.NativeImageModel;

/**
 * Names the likeliest classes of images, as {@code ferrocaffe classify} does.
 *
 * <p>It has a {@link Predictor} of its own, so calls from several threads take turns in the net. An image that cannot
 * be read throws a {@link FileException}, and the classifier stays usable.
 */
public final class Classifier implements AutoCloseable {
    private final NativeImageModel model;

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
    }

    /**
     * Returns the {@code count} likeliest classes of an image file, the likeliest first.
     *
     * @throws ShapeException unless the model gives a list of scores, with one for each label if there are labels
     */
    public List<Classification> classify(Path file, int count) {
        return classify(Photo.of(file), count);
    }

    /** Does what {@link #classify(Path, int)} does, with the contents of the file. */
    public List<Classification> classify(byte[] file, int count) {
        return classify(Photo.of(file), count);
    }

    /** Does what {@link #classify(Path, int)} does, with a decoded image. */
    public List<Classification> classify(BufferedImage image, int count) {
        return classify(Pixels.wrap(image), count);
    }

    /** Does what {@link #classify(Path, int)} does, with a photo in any form. */
    public List<Classification> classify(Photo photo, int count) {
        return classify(Collections.singletonList(photo), count).get(0).get();
    }

    /**
     * Does what {@link #classify(Path, int)} does with any number of photos, which are decoded on several threads and
     * go through the net in batches. A photo that cannot be read fails only itself.
     *
     * @return an outcome for each photo, in their order
     */
    public List<Outcome<Classification>> classify(List<Photo> photos, int count) {
        PhotoBatch batch = new PhotoBatch(photos);
        return batch.outcomes(model.classify(batch, count), Classification::new);
    }

    /**
     * Measures it in one pass, as {@code ferrocaffe evaluate} does. A photo that cannot be read is left out, and named.
     *
     * @param data a folder with a subfolder for each class, a list of files and labels, an LMDB or a LevelDB
     * @throws java.util.concurrent.CancellationException if the thread is interrupted
     */
    public Evaluation evaluate(Path data, int topK) {
        String name = Sources.localName(data);
        return new Evaluation(Evaluations.get().ofClassifier(model, name, topK, Evaluation::checkNotInterrupted));
    }

    /** Frees the working memory. The model stays open. */
    @Override
    public void close() {
        model.close();
    }
}
