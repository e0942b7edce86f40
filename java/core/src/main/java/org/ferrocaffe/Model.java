package org.ferrocaffe;

import java.io.InputStream;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import org.ferrocaffe.internal.NativeImageModel;
import org.ferrocaffe.internal.NativeModel;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.NativeServer;
import org.ferrocaffe.internal.Quantizations;
import org.ferrocaffe.internal.Services;

/**
 * A trained net, for inference. It is immutable, and any number of threads may use it.
 *
 * <p>Load it once, and give each thread a {@link Predictor} or all of them one {@link Server}. They share the model's
 * one copy of the weights.
 *
 * <pre>{@code
 * try (Model model = Model.load(prototxt, caffemodel); Predictor predictor = model.newPredictor()) {
 *     Tensor image = model.preprocessing().withMean(104, 117, 123).apply(photo);
 *     int[] classes = predictor.predict(image).top(5);
 * }
 * }</pre>
 *
 * <p>Loading throws a {@link FileException} for a file that is unreadable or not what it should be, a
 * {@link DefinitionException} for a definition that makes no sense, a {@link ShapeException} for weights that do not
 * fit, and a {@link DeviceException} for a device that is unusable.
 *
 * <p>A definition may leave the size of an input open: it has no shape, sizes of 0, or a placeholder such as
 * 1 x 1 x 1 x 1. The size then comes with each tensor, and it is the first prediction that finds weights which do not
 * fit.
 */
public final class Model implements AutoCloseable {
    private final NativeModel model;
    private final NativeOptions predictorOptions;

    private Model(NativeModel model, Options options) {
        this.model = model;
        predictorOptions = options.withDevice(device()).withPrecision(precision()).toNative();
    }

    private static Model load(byte[] definition, byte[] caffemodel, String source, Options options) {
        return new Model(
            NativeModel.load(definition, caffemodel, source, options.toNative()), options);
    }

    /** Loads a model for the CPU. */
    public static Model load(Path prototxt, Path caffemodel) {
        return load(prototxt, caffemodel, Options.defaults());
    }

    /** Loads a model from files, which may be on any file system, such as that of a JAR. */
    public static Model load(Path prototxt, Path caffemodel, Options options) {
        byte[] definition = Sources.definition(prototxt);
        if (!Sources.isLocal(caffemodel)) {
            return load(definition, Sources.read(caffemodel), caffemodel.toString(), options);
        }
        return new Model(
            NativeModel.load(definition, caffemodel.toString(), options.toNative()),
            options);
    }

    /** Loads a model from the contents of its two files. The arrays are not kept. */
    public static Model load(byte[] prototxt, byte[] caffemodel, Options options) {
        byte[] definition = Services.get().parseNet(prototxt, "the definition in memory");
        return load(definition, caffemodel, "the weights in memory", options);
    }

    /** Loads a model from streams. They are read to their ends and left open. */
    public static Model load(InputStream prototxt, InputStream caffemodel, Options options) {
        String source = "the stream of the definition";
        byte[] definition = Services.get().parseNet(Sources.read(prototxt, source), source);
        String weightsSource = "the stream of weights";
        return load(definition, Sources.read(caffemodel, weightsSource), weightsSource, options);
    }

    /**
     * Makes a predictor. That is quick and copies no weights. Its first call plans the net and takes its working
     * memory, so keep a predictor for many calls. The form of the filters that the fast kernels read is made once, and
     * shared by all predictors that are open.
     */
    public Predictor newPredictor() {
        return new Predictor(new BlobNames(this), model.newPredictor(predictorOptions));
    }

    /** Starts a server, which any number of threads may call. It goes on working after the model is closed. */
    public Server newServer(ServerOptions options) {
        return new Server(this, options);
    }

    NativeServer startServer(ServerOptions options) {
        ServerOptions.Photos photos = options.photos;
        return model.newServer(predictorOptions, options.workers, options.maxBatch, options.maxDelay.toNanos(),
            options.queueCapacity, photos.steps, photos.labels, photos.output);
    }

    NativeImageModel newClassifier(Preprocessing preprocessing, List<String> labels, String output) {
        return model.newClassifier(predictorOptions, preprocessing.steps, labels, output);
    }

    NativeImageModel newDetector(Preprocessing preprocessing, List<String> labels, String output) {
        return model.newDetector(predictorOptions, preprocessing.steps, labels, output);
    }

    /**
     * Returns the preprocessing that only resizes an image to the first input's channels, height and width.
     *
     * @throws ShapeException if that input is not a batch of images, or the definition leaves their size open
     */
    public Preprocessing preprocessing() {
        int[] shape = inputNames().isEmpty() ? new int[0] : model.statedShape(0);
        if (Arrays.stream(shape).skip(shape.length == 4 ? 1 : 0).anyMatch(size -> size == 0)) {
            throw new ShapeException("the definition does not tell the size of '" + inputNames().get(0)
                + "'; give it to Preprocessing.of");
        }
        if (shape.length != 4) {
            throw new ShapeException("images need an input with four axes, not " + Arrays.toString(shape));
        }
        return Preprocessing.of(shape[1], shape[2], shape[3]);
    }

    /** Does {@link #quantize(Preprocessing, Path, Path, QuantizationOptions)} with the default options. */
    public Quantization quantize(Preprocessing preprocessing, Path data, Path caffemodel) {
        return quantize(preprocessing, data, caffemodel, QuantizationOptions.defaults());
    }

    /**
     * Calibrates the model on images and writes its weights in int8, as {@code ferrocaffe quantize} does. Loaded with
     * the same definition, they run in {@link Precision#INT8} on the CPU. This model stays as it is.
     *
     * @param preprocessing the one that predictions will use
     * @param data a folder of images, a list of files and labels, an LMDB or a LevelDB
     * @param caffemodel the file to write
     * @throws java.util.concurrent.CancellationException if the thread is interrupted
     */
    public Quantization quantize(Preprocessing preprocessing, Path data, Path caffemodel, QuantizationOptions options) {
        return new Quantization(Quantizations.get().quantize(model, preprocessing.steps, Sources.localName(data),
            Sources.localName(caffemodel), options.images, options.maxError, options.kept,
            Evaluation::checkNotInterrupted));
    }

    /** Returns the names of the inputs. */
    public List<String> inputNames() {
        return Net.listOf(model.inputNames());
    }

    /** Returns the names of the blobs that no layer reads. */
    public List<String> outputNames() {
        return Net.listOf(model.outputNames());
    }

    /**
     * Returns the shape that the definition gives an input, an output or any other blob. If the weights do not fit
     * the definition's placeholder, it is the shape of the first prediction.
     *
     * @throws ShapeException before that prediction
     * @throws IllegalArgumentException if there is no such blob; the message lists the names
     */
    public int[] shape(String blob) {
        return model.shape(blob);
    }

    /**
     * Returns the layers that got no weights from the caffemodel. A prediction that depends on one of them fails,
     * unless the definition gives its values: as blobs, or by a constant or bilinear filler.
     */
    public List<String> layersWithoutWeights() {
        return Net.listOf(model.layersWithoutWeights());
    }

    /** Returns the device that the predictors use. */
    public Device device() {
        return Device.fromCode(model.device());
    }

    /** Returns the precision that the predictors use. */
    public Precision precision() {
        return Precision.valueOf(model.precision());
    }

    /** Closes the model. Its predictors go on working, and the weights are freed with the last of them. */
    @Override
    public void close() {
        model.close();
    }
}
