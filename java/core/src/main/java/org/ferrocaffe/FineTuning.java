package org.ferrocaffe;

import java.nio.file.Path;
import java.util.Objects;
import java.util.Optional;
import java.util.function.Consumer;
import java.util.stream.Stream;
import org.ferrocaffe.internal.Evaluations;

/**
 * Retrains a classifier or an SSD on folders of one's own photos, as {@code ferrocaffe finetune} does. Immutable:
 * each {@code with} method returns a changed copy.
 */
public final class FineTuning {
    private final Path prototxt;
    private final Path caffemodel;
    private final Preprocessing preprocessing;
    private Options options = Options.defaults();
    private TrainingListener listener = new TrainingListener() { };
    private String output;
    private int epochs;
    private int batchSize;
    private float rateFactor;
    private double validationShare = -1;
    private boolean mirror;
    private boolean freeze;
    private int seed;

    private FineTuning(Path prototxt, Path caffemodel, Preprocessing preprocessing) {
        this.prototxt = Objects.requireNonNull(prototxt, "prototxt");
        this.caffemodel = Objects.requireNonNull(caffemodel, "caffemodel");
        this.preprocessing = Objects.requireNonNull(preprocessing, "preprocessing");
    }

    /**
     * Starts from a trained classifier or SSD.
     *
     * @param prototxt a deploy or a training net
     * @param preprocessing the size, and the mean, scale and order of channels that it was trained with
     */
    public static FineTuning of(Path prototxt, Path caffemodel, Preprocessing preprocessing) {
        return new FineTuning(prototxt, caffemodel, preprocessing);
    }

    private static void require(boolean isValid, String requirement) {
        if (!isValid) {
            throw new IllegalArgumentException(requirement);
        }
    }

    private FineTuning with(Consumer<FineTuning> change) {
        FineTuning copy = new FineTuning(prototxt, caffemodel, preprocessing);
        copy.options = options;
        copy.listener = listener;
        copy.output = output;
        copy.epochs = epochs;
        copy.batchSize = batchSize;
        copy.rateFactor = rateFactor;
        copy.validationShare = validationShare;
        copy.mirror = mirror;
        copy.freeze = freeze;
        copy.seed = seed;
        change.accept(copy);
        return copy;
    }

    /** Chooses the device and the precision. */
    public FineTuning withOptions(Options newOptions) {
        return with(copy -> copy.options = Objects.requireNonNull(newOptions, "options"));
    }

    /** Has a listener follow the training. */
    public FineTuning withListener(TrainingListener newListener) {
        return with(copy -> copy.listener = Objects.requireNonNull(newListener, "listener"));
    }

    /** Names the blob of the old scores, for a net with several outputs. */
    public FineTuning withOutput(String blob) {
        return with(copy -> copy.output = Objects.requireNonNull(blob, "output"));
    }

    /** Sets the passes over the photos. The default is 10, or 100 iterations if that is more; for an SSD 30 or 1000. */
    public FineTuning withEpochs(int count) {
        require(count > 0, "there must be at least one epoch");
        return with(copy -> copy.epochs = count);
    }

    /** Sets the photos in each iteration. The default is 16. */
    public FineTuning withBatchSize(int size) {
        require(size > 0, "the batch size must be at least 1");
        return with(copy -> copy.batchSize = size);
    }

    /** Multiplies the learning rates, which are chosen from the sizes of the weights and the features. */
    public FineTuning withRateFactor(float factor) {
        require(factor > 0, "the rates' factor must be above 0");
        return with(copy -> copy.rateFactor = factor);
    }

    /** Sets the share of each class that is held out, from 0 to below 1. The default is 0.2. */
    public FineTuning withValidationShare(double share) {
        require(share >= 0 && share < 1, "the share must be from 0 to below 1");
        return with(copy -> copy.validationShare = share);
    }

    /** Also trains on mirror images. */
    public FineTuning withMirror() {
        return with(copy -> copy.mirror = true);
    }

    /** Trains only the new last layer, which is quicker. */
    public FineTuning withFrozenBody() {
        return with(copy -> copy.freeze = true);
    }

    /** Chooses another split, order and crops. */
    public FineTuning withSeed(int newSeed) {
        return with(copy -> copy.seed = newSeed);
    }

    /**
     * Trains, and writes {@code deploy.prototxt}, {@code weights.caffemodel}, {@code labels.txt} and two pages. The new
     * model subtracts the mean and scales by itself, so it takes {@link Model#preprocessing()} as that is.
     * Interrupting the thread ends the training early; the model is still written.
     *
     * @param photos has a subfolder for each class, or for an SSD images with VOC's annotations
     * @param folder must be new or empty
     * @return how the model does on the photos that were held out, if there are any
     */
    public Optional<Evaluation> run(Path photos, Path folder) {
        String[] paths = Stream.of(prototxt, caffemodel, photos, folder).map(Sources::localName).toArray(String[]::new);
        Training training = new Training();
        training.listeners.add(listener);
        Object[] table = Evaluations.get().fineTune(paths, preprocessing.steps, output, options.toNative(), epochs,
            batchSize, rateFactor, validationShare, mirror, freeze, seed, training.new Run(null));
        return ((double[]) table[0]).length == 0 ? Optional.empty() : Optional.of(new Evaluation(table));
    }
}
