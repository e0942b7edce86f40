package org.ferrocaffe.internal;

import java.util.Arrays;
import java.util.List;

/** The library's predictor. Values pass through its blobs, which close with it, so that they are copied only once. */
public final class NativePredictor extends Handle {
    NativePredictor(long id) {
        super(id, null);
    }

    /** Gives the inputs, in the model's order, their shapes for the next pass. */
    public void prepare(int[][] shapes) {
        int[] axisCounts = new int[shapes.length];
        int[] sizes = {};
        for (int input = 0; input < shapes.length; input++) {
            int axes = shapes[input].length;
            axisCounts[input] = axes;
            sizes = Arrays.copyOf(sizes, sizes.length + axes);
            System.arraycopy(shapes[input], 0, sizes, sizes.length - axes, axes);
        }
        prepareSizes(axisCounts, sizes);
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

    private native void prepareSizes(int[] axisCounts, int[] sizes);

    private native long[] fetchInputs();

    private native long fetchOutput(String name);
}
