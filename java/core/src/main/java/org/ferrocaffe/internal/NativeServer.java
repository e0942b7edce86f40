package org.ferrocaffe.internal;

import java.nio.FloatBuffer;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.ToLongFunction;
import org.ferrocaffe.Tensor;

/** The library's server. Inputs are in the model's order, and are copied before a call returns. */
public final class NativeServer extends Handle {
    NativeServer(long id) {
        super(id, null);
    }

    public NativeRequest submit(Tensor[] inputs, List<String> outputs) {
        return request(ended -> submitTensors(flatten(inputs), outputs.toArray(new String[0]), ended));
    }

    public NativeRequest classify(NativePhoto photo, int count) {
        return request(ended -> submitToClassify(photo, count, ended));
    }

    public NativeRequest detect(NativePhoto photo, float threshold) {
        return request(ended -> submitToDetect(photo, threshold, ended));
    }

    private NativeRequest request(ToLongFunction<CompletableFuture<Throwable>> submit) {
        CompletableFuture<Throwable> ended = new CompletableFuture<>();
        return new NativeRequest(submit.applyAsLong(ended), this, ended);
    }

    public void warmUp(Tensor[] inputs, List<String> outputs) {
        warmUpWithTensors(flatten(inputs), outputs.toArray(new String[0]));
    }

    public native long[] statistics();

    /** Finishes the requests that were accepted, and ends the workers. */
    public native void stop();

    /** This server; then for each tensor an array with its values, and one with their first index and the shape. */
    private Object[] flatten(Tensor[] tensors) {
        Object[] parts = new Object[1 + 2 * tensors.length];
        parts[0] = this;
        for (int index = 0; index < tensors.length; index++) {
            FloatBuffer values = tensors[index].buffer();
            int[] shape = tensors[index].shape();
            int[] layout = new int[1 + shape.length];
            layout[0] = values.hasArray() ? values.arrayOffset() + values.position() : 0;
            System.arraycopy(shape, 0, layout, 1, shape.length);
            parts[2 * index + 1] = values.hasArray() ? values.array() : tensors[index].toArray();
            parts[2 * index + 2] = layout;
        }
        return parts;
    }

    private native long submitTensors(Object[] inputs, String[] outputs, CompletableFuture<Throwable> ended);

    private native long submitToClassify(NativePhoto photo, int count, CompletableFuture<Throwable> ended);

    private native long submitToDetect(NativePhoto photo, float threshold, CompletableFuture<Throwable> ended);

    private native void warmUpWithTensors(Object[] inputs, String[] outputs);
}
