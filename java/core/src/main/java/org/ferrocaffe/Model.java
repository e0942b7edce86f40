package org.ferrocaffe;

import java.io.InputStream;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.function.Function;
import org.ferrocaffe.internal.Services;

/**
 * A trained net, for inference. It is immutable, and any number of threads may use it.
 *
 * <p>Load it once, and give each thread a {@link Predictor}. They all share the model's one copy of the weights.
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
 */
public final class Model implements AutoCloseable {
    /** Owns the weights, and never runs. */
    private final Net net;
    private final List<String> layersWithoutWeights;
    private final byte[] predictorDefinition;
    private final Options predictorOptions;

    private Model(byte[] definition, Function<Net, List<String>> loadWeights, Options options) {
        net = Net.build(definition, Phase.TEST, options);
        try {
            layersWithoutWeights = loadWeights.apply(net);
            predictorDefinition = Services.get().withoutFillers(definition);
            predictorOptions = options.withDevice(net.device()).withPrecision(net.precision());
        } catch (RuntimeException | Error e) {
            net.close();
            throw e;
        }
    }

    /** Loads a model for the CPU. */
    public static Model load(Path prototxt, Path caffemodel) {
        return load(prototxt, caffemodel, Options.defaults());
    }

    /** Loads a model from files, which may be on any file system, such as that of a JAR. */
    public static Model load(Path prototxt, Path caffemodel, Options options) {
        return new Model(Sources.definition(prototxt), built -> built.loadWeights(caffemodel), options);
    }

    /** Loads a model from the contents of its two files. The arrays are not kept. */
    public static Model load(byte[] prototxt, byte[] caffemodel, Options options) {
        byte[] definition = Services.get().parseNet(prototxt, "the definition in memory");
        return new Model(definition, built -> built.loadWeights(caffemodel), options);
    }

    /** Loads a model from streams. They are read to their ends and left open. */
    public static Model load(InputStream prototxt, InputStream caffemodel, Options options) {
        String source = "the stream of the definition";
        byte[] definition = Services.get().parseNet(Sources.read(prototxt, source), source);
        return new Model(definition, built -> built.loadWeights(caffemodel), options);
    }

    /**
     * Makes a predictor. That is quick and copies no weights. Its first call plans the net and takes its working
     * memory, so keep a predictor for many calls. The form of the filters that the fast kernels read is made once, and
     * shared by all predictors that are open.
     */
    public Predictor newPredictor() {
        Net own = Net.build(predictorDefinition, Phase.TEST, predictorOptions);
        try {
            own.shareWeightsWith(net);
            return new Predictor(own);
        } catch (RuntimeException | Error e) {
            own.close();
            throw e;
        }
    }

    /**
     * Returns the preprocessing that only resizes an image to the first input's channels, height and width.
     *
     * @throws ShapeException if that input is not a batch of images
     */
    public Preprocessing preprocessing() {
        int[] shape = inputNames().isEmpty() ? new int[0] : shape(inputNames().get(0));
        if (shape.length != 4) {
            throw new ShapeException("images need an input with four axes, not " + Arrays.toString(shape));
        }
        return Preprocessing.of(shape[1], shape[2], shape[3]);
    }

    /** Returns the names of the inputs. */
    public List<String> inputNames() {
        return net.inputNames();
    }

    /** Returns the names of the blobs that no layer reads. */
    public List<String> outputNames() {
        return net.outputNames();
    }

    /**
     * Returns the shape that the definition gives an input, an output or any other blob.
     *
     * @throws IllegalArgumentException if there is no such blob; the message lists the names
     */
    public int[] shape(String blob) {
        return net.blob(blob).shape();
    }

    /** Returns the layers that got no weights from the caffemodel, and keep what their fillers made. */
    public List<String> layersWithoutWeights() {
        return layersWithoutWeights;
    }

    /** Returns the device that the predictors use. */
    public Device device() {
        return net.device();
    }

    /** Returns the precision that the predictors use. */
    public Precision precision() {
        return net.precision();
    }

    /** Closes the model. Its predictors go on working, and the weights are freed with the last of them. */
    @Override
    public void close() {
        net.close();
    }
}
