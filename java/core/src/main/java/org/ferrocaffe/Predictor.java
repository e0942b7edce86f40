package org.ferrocaffe;

import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.ferrocaffe.internal.NativePredictor;

/**
 * Runs a {@link Model}. Inputs may change shape from call to call, and the results belong to the caller.
 *
 * <p>Calls from several threads take turns, so give each thread its own predictor, or share a {@link Server}.
 * A wrong or missing name throws an {@link IllegalArgumentException} that lists the right ones, and a shape that the
 * layers cannot take throws a {@link ShapeException}. An output that depends on a layer which got no weights throws a
 * {@link FileException} that names the layer. The predictor stays usable after each.
 */
public final class Predictor implements AutoCloseable {
    private final BlobNames names;
    private final NativePredictor predictor;
    private final Object turn = new Object();
    /** The blobs that have been asked for. */
    private final Map<String, Blob> outputBlobs = new HashMap<>();
    /** Null before the first call, whose shapes the net may need. */
    private List<Blob> inputBlobs;

    Predictor(BlobNames names, NativePredictor predictor) {
        this.names = names;
        this.predictor = predictor;
    }

    /** Runs a model that has one input and one output. */
    public Tensor predict(Tensor input) {
        return names.onlyOutput(predict(names.onlyInput(input)));
    }

    /**
     * Runs the model on named inputs.
     *
     * @param inputs a tensor for every input
     * @param outputs the blobs to return, which may be inner ones; none means the model's outputs
     * @return the blobs by name, in the order asked for
     */
    public Map<String, Tensor> predict(Map<String, Tensor> inputs, String... outputs) {
        Map<String, Tensor> results = new LinkedHashMap<>();
        synchronized (turn) {
            Map<String, Blob> wanted = run(inputs, names.outputs(outputs));
            wanted.forEach((name, blob) -> results.put(name, Tensor.of(blob.read(), blob.shape())));
        }
        return results;
    }

    /**
     * Runs the model, and copies blobs into the caller's buffers instead of new arrays.
     *
     * @param inputs a tensor for every input
     * @param outputs a buffer for each blob wanted; it is filled from its position, which does not move
     * @return for each name, a tensor over the filled part of its buffer
     * @throws ShapeException if a buffer is too small
     */
    public Map<String, Tensor> predictInto(Map<String, Tensor> inputs, Map<String, FloatBuffer> outputs) {
        Map<String, Tensor> results = new LinkedHashMap<>();
        synchronized (turn) {
            run(inputs, outputs.keySet()).forEach((name, blob) -> {
                FloatBuffer target = outputs.get(name).slice();
                blob.readInto(target);
                target.flip();
                results.put(name, Tensor.of(target, blob.shape()));
            });
        }
        return results;
    }

    /** Returns the outputs' blobs. */
    private Map<String, Blob> run(Map<String, Tensor> inputs, Iterable<String> outputs) {
        Tensor[] tensors = names.inOrder(inputs);
        int[][] shapes = new int[tensors.length][];
        Arrays.setAll(shapes, input -> tensors[input].shape());
        long uploads = predictor.prepare(shapes);
        Map<String, Blob> wanted = new LinkedHashMap<>();
        for (String name : outputs) {
            wanted.put(name, outputBlobs.computeIfAbsent(name, unused -> new Blob(predictor.output(name))));
        }
        if (inputBlobs == null) {
            inputBlobs = Blob.wrap(predictor.inputs());
        }
        for (int input = 0; input < tensors.length; input++, uploads >>>= 1) {
            FloatBuffer values = tensors[input].buffer();
            if ((uploads & 1) == 0 || !predictor.upload(input, values)) {
                inputBlobs.get(input).write(values);
            }
        }
        predictor.forward();
        return wanted;
    }

    /** Frees the working memory, after the call in progress. It does nothing the second time. */
    @Override
    public void close() {
        synchronized (turn) {
            predictor.close();
        }
    }
}
