package org.ferrocaffe.spark;

import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.internal.DefinitionOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.Services;

/** A net's shapes, which the driver finds out without weights. */
final class Outline {
    final byte[] definition;
    final Map<String, int[]> inputs = new LinkedHashMap<>();
    /** The first axis of every input. */
    final int batch;
    final long parameterBytes;

    private final Map<String, int[]> shapes;
    /** With one more row; null if the net has its batch size built in. */
    private final Map<String, int[]> grownShapes;

    Outline(byte[] definition) {
        this.definition = definition;
        try (NativeNet net = build(definition)) {
            shapes = shapes(net);
            inputNames(net).forEach(name -> inputs.put(name, shapes.get(name)));
            batch = commonBatch();
            parameterBytes = net.params().stream().mapToLong(NativeBlob::count).sum() * Float.BYTES;
            grownShapes = grow(net);
        }
    }

    /** Of only the layers and inputs that these blobs depend on. */
    static Outline upTo(byte[] definition, String... blobs) {
        return new Outline(DefinitionOps.get().prune(definition, blobs));
    }

    /** The net with the {@code inputSize}, if there is one. */
    static byte[] sized(byte[] definition, CaffeParams<?> params) {
        int[] size = params.getInputSize();
        if (size.length > 0 && (size.length != 2 || size[0] < 1 || size[1] < 1)) {
            throw new ShapeException("inputSize is " + Arrays.toString(size) + ", but must be a height and a width");
        }
        return size.length == 0 ? definition : DefinitionOps.get().withImageSize(definition, size[0], size[1]);
    }

    static List<String> inputNames(byte[] definition) {
        try (NativeNet net = build(definition)) {
            return inputNames(net);
        }
    }

    private static NativeNet build(byte[] definition) {
        return NativeNet.create(Services.get().withoutFillers(definition), NativeOptions.CPU);
    }

    private static List<String> inputNames(NativeNet net) {
        return Arrays.stream(net.inputIndices()).mapToObj(net.blobNames()::get).collect(Collectors.toList());
    }

    private int commonBatch() {
        int[] first = inputs.values().stream().findFirst()
            .orElseThrow(() -> new DefinitionException("the net has no Input layer for the columns to go to"));
        inputs.forEach((name, shape) -> {
            if (shape.length == 0 || count(shape) == 0 || shape[0] != first[0]) {
                throw new DefinitionException("the input '" + name + "' has shape " + Arrays.toString(shape)
                    + ", but every input must hold values and have the batch size as its first axis. "
                    + "setInputSize gives an image's input its size");
            }
        });
        return first[0];
    }

    private Map<String, int[]> grow(NativeNet net) {
        try {
            for (int index : net.inputIndices()) {
                NativeBlob input = net.blobs().get(index);
                input.reshape(withRows(input.shape(), batch + 1));
            }
            net.reshape();
            return shapes(net);
        } catch (ShapeException | DefinitionException e) {
            return null;
        }
    }

    private static Map<String, int[]> shapes(NativeNet net) {
        Map<String, int[]> shapes = new LinkedHashMap<>();
        for (int index = 0; index < net.blobNames().size(); index++) {
            shapes.put(net.blobNames().get(index), net.blobs().get(index).shape());
        }
        return shapes;
    }

    static int count(int[] shape) {
        return Arrays.stream(shape).reduce(1, Math::multiplyExact);
    }

    static int[] withRows(int[] shape, int rows) {
        int[] changed = shape.clone();
        changed[0] = rows;
        return changed;
    }

    boolean takesAnyBatch() {
        return grownShapes != null;
    }

    /** Whether a blob has one item for each row, whatever their number. */
    boolean followsRows(String blob) {
        int[] shape = shapes.get(blob);
        return takesAnyBatch() && shape.length > 0 && shape[0] == batch
            && Arrays.equals(grownShapes.get(blob), withRows(shape, batch + 1));
    }

    /** Fails unless, at the definition's own batch size, the blob can be divided among the rows. */
    void checkDivisible(String blob) {
        int[] shape = shapes.get(blob);
        if (batch > 1 && (shape.length == 0 || shape[0] != batch)) {
            throw new ShapeException("the blob '" + blob + "' has shape " + Arrays.toString(shape) + " for " + batch
                + " rows, so it cannot be a column; give the net's inputs the batch size 1");
        }
    }

    int countPerRow(String blob) {
        return count(shapes.get(blob)) / batch;
    }
}
