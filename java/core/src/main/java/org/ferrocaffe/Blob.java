package org.ferrocaffe;

import java.util.Arrays;
import org.ferrocaffe.internal.NativeBlob;

/**
 * An array of floats in a net, in row-major order (N, C, H, W for images), and its gradient.
 *
 * <p>A blob keeps its net from being collected, and is closed with it.
 */
public final class Blob {
    private final NativeBlob blob;

    Blob(NativeBlob blob) {
        this.blob = blob;
    }

    /** Returns the length of each axis. A loss has no axes and one value. */
    public int[] shape() {
        return blob.shape();
    }

    /** Returns the number of values. */
    public int size() {
        return blob.count();
    }

    /** Changes the shape of an input. The rest of the net follows on the next pass. */
    public void reshape(int... shape) {
        blob.reshape(shape);
    }

    /** Returns a copy of the values. */
    public float[] read() {
        return blob.toArray(NativeBlob.Part.DATA);
    }

    /** Returns a copy of the gradient. */
    public float[] readGradient() {
        return blob.toArray(NativeBlob.Part.DIFF);
    }

    /**
     * Replaces the values.
     *
     * @throws ShapeException unless there are exactly {@link #size()} of them
     */
    public void write(float[] values) {
        if (values.length != size()) {
            throw new ShapeException("a blob of shape " + Arrays.toString(shape()) + " holds " + size()
                + " values, not " + values.length);
        }
        blob.host(NativeBlob.Part.DATA, true).put(0, values, 0, values.length);
    }
}
