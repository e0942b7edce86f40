package org.ferrocaffe.internal;

import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.List;

/** The library's predictor. Values pass through its blobs, which close with it, so that they are copied only once. */
public final class NativePredictor extends Handle {
    NativePredictor(long id) {
        super(id, null);
    }

    /**
     * Gives the inputs, in the model's order, their shapes for the next pass.
     *
     * @return a bit for each input that is better given to {@link #upload}, the lowest for the first
     */
    public long prepare(int[][] shapes) {
        int[] axisCounts = new int[shapes.length];
        int[] sizes = {};
        for (int input = 0; input < shapes.length; input++) {
            int axes = shapes[input].length;
            axisCounts[input] = axes;
            sizes = Arrays.copyOf(sizes, sizes.length + axes);
            System.arraycopy(shapes[input], 0, sizes, sizes.length - axes, axes);
        }
        return prepareSizes(axisCounts, sizes);
    }

    /** Sends what remains in a buffer straight to an input on a GPU. Returns false if it must go through the blob. */
    public boolean upload(int input, FloatBuffer values) {
        if (values.hasArray()) {
            return uploadValues(input, values.array(), values.arrayOffset() + values.position());
        }
        return values.isDirect() && values.order() == ByteOrder.nativeOrder()
            && uploadValues(input, values, values.position());
    }

    /** New handles, in the model's order. */
    public List<NativeBlob> inputs() {
        return adopt(fetchInputs(), id -> new NativeBlob(id, this));
    }

    public native void forward();

    /** A new handle. It fails unless the blob exists and has the weights that it depends on. */
    public NativeBlob output(String name) {
        return adopt(new long[] {fetchOutput(name)}, id -> new NativeBlob(id, this)).get(0);
    }

    private native long prepareSizes(int[] axisCounts, int[] sizes);

    private native boolean uploadValues(int input, Object values, int start);

    private native long[] fetchInputs();

    private native long fetchOutput(String name);
}
