package org.ferrocaffe;

import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.Services;

/**
 * A Caffe net: write its input blobs, run a pass, and read any blob by name.
 *
 * <p>Any thread may use a net; overlapping calls run one after another. {@link #close()} frees its memory, and so
 * does garbage collection.
 */
public final class Net implements AutoCloseable {
    private final NativeNet net;
    private final boolean owner;

    Net(NativeNet net, boolean owner) {
        this.net = net;
        this.owner = owner;
    }

    /** Builds the net that a prototxt file defines, with its weights as the fillers make them. */
    public static Net load(Path prototxt, Phase phase, Options options) {
        return build(Sources.definition(prototxt), phase, options);
    }

    /** Builds the net that the text of a prototxt defines. */
    public static Net parse(String prototxt, Phase phase, Options options) {
        return build(Engine.get().parseText(Engine.NET, prototxt.getBytes(StandardCharsets.UTF_8)), phase, options);
    }

    private static Net build(byte[] definition, Phase phase, Options options) {
        byte[] phased = Engine.get().withState(definition, phase.ordinal(), 0, new String[0]);
        return new Net(NativeNet.create(phased, options.toNative()), true);
    }

    /**
     * Copies weights from a caffemodel file into the layers with the same names. After an exception the weights are
     * as they were.
     *
     * @return the names of the layers that have weights but got none
     * @throws FileException if the file is not a caffemodel, or no layer gets any weights
     * @throws ShapeException if a layer's weights do not fit
     */
    public List<String> loadWeights(Path caffemodel) {
        return Sources.isLocal(caffemodel)
            ? listOf(Services.get().loadWeights(net, caffemodel.toString()))
            : loadWeights(Sources.read(caffemodel), caffemodel.toString());
    }

    /** Does what {@link #loadWeights(Path)} does, with the contents of the file. */
    public List<String> loadWeights(byte[] caffemodel) {
        return loadWeights(caffemodel, "the weights in memory");
    }

    /** Does what {@link #loadWeights(Path)} does, with a stream. It is read to its end and left open. */
    public List<String> loadWeights(InputStream caffemodel) {
        String source = "the stream of weights";
        return loadWeights(Sources.read(caffemodel, source), source);
    }

    private List<String> loadWeights(byte[] caffemodel, String source) {
        return listOf(Services.get().loadWeightsFrom(net, caffemodel, source));
    }

    /** Returns what {@link #saveWeights(Path)} would write. */
    public byte[] weightsAsBytes() {
        return net.toProto(false);
    }

    /** Writes the weights as a caffemodel file, atomically. */
    public void saveWeights(Path caffemodel) {
        net.save(Sources.localName(caffemodel));
    }

    /** Makes the layers with the same names use the other net's weights, and see every later change to them. */
    public void shareWeightsWith(Net other) {
        net.shareWeightsWith(other.net);
    }

    /** Runs the forward pass and returns the weighted sum of the losses. */
    public float forward() {
        return net.forward();
    }

    /** Runs the backward pass of the last forward pass. Gradients of weights add up over passes, as in Caffe. */
    public void backward() {
        net.backward();
    }

    /** Runs both passes in one call, which is faster than two, and returns the loss. */
    public float forwardBackward() {
        return net.forwardBackward();
    }

    /** Sets the gradients of all weights to zero. */
    public void clearGradients() {
        net.clearParamDiffs();
    }

    /** Returns the names of the layers in order, with the Split layers that Caffe inserts. */
    public List<String> layerNames() {
        return listOf(net.layerNames());
    }

    /**
     * Returns the parameters of a layer: usually its weights and then its bias.
     *
     * @throws IllegalArgumentException if there is no such layer; the message lists the names
     */
    public List<Blob> parameters(String layer) {
        List<String> names = layerNames();
        if (!names.contains(layer)) {
            throw new IllegalArgumentException("the net has no layer '" + layer + "'; it has " + names);
        }
        // Of the layers that share a name, those with parameters have the same ones.
        return Blob.wrap(IntStream.range(0, names.size()).filter(index -> names.get(index).equals(layer))
            .mapToObj(net::layerParams).filter(params -> !params.isEmpty()).findFirst()
            .orElse(Collections.emptyList()));
    }

    /**
     * Returns the blob with this name.
     *
     * @throws IllegalArgumentException if there is none; the message lists the names
     */
    public Blob blob(String name) {
        int index = net.blobNames().indexOf(name);
        if (index < 0) {
            throw new IllegalArgumentException("the net has no blob '" + name + "'; it has " + blobNames());
        }
        return new Blob(net.blobs().get(index));
    }

    /** Returns the names of all blobs, in the order in which the layers make them. */
    public List<String> blobNames() {
        return net.blobNames();
    }

    /** Returns the names of the blobs that the caller writes. */
    public List<String> inputNames() {
        return names(net.inputIndices());
    }

    /** Returns the names of the blobs that no layer reads. */
    public List<String> outputNames() {
        return names(net.outputIndices());
    }

    static List<String> listOf(String[] names) {
        return Collections.unmodifiableList(Arrays.asList(names));
    }

    private List<String> names(int[] indices) {
        return Collections.unmodifiableList(
            IntStream.of(indices).mapToObj(blobNames()::get).collect(Collectors.toList()));
    }

    /** Returns the device that runs the passes. */
    public Device device() {
        return Device.fromCode(net.device());
    }

    /** Returns the precision in use. */
    public Precision precision() {
        return Precision.valueOf(net.precision());
    }

    /** Frees the net once the calls in progress end. It does nothing the second time, or to a solver's net. */
    @Override
    public void close() {
        if (owner) {
            net.close();
        }
    }
}
