package org.ferrocaffe;

import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.stream.Collectors;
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

    static List<Blob> wrap(List<NativeBlob> blobs) {
        return Collections.unmodifiableList(blobs.stream().map(Blob::new).collect(Collectors.toList()));
    }

    /** Returns the length of each axis. A loss has no axes and one value. */
    public int[] shape() {
        return blob.shape();
    }

    /** Returns the number of values. */
    public int size() {
        return blob.count();
    }

    /** Changes the shape of an input, or of a {@link Layer}'s top. The rest of the net follows on the next pass. */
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
        write(NativeBlob.Part.DATA, values);
    }

    /**
     * Replaces the values with those that remain in a buffer, direct or not. Its position stays.
     *
     * @throws ShapeException unless exactly {@link #size()} remain
     */
    public void write(FloatBuffer values) {
        FloatBuffer source = values.duplicate();
        checkSize(source.remaining());
        blob.host(NativeBlob.Part.DATA, true).put(0, source);
    }

    /**
     * Copies the values into a buffer, direct or not, and advances its position past them.
     *
     * @throws ShapeException if fewer than {@link #size()} remain
     */
    public void readInto(FloatBuffer target) {
        int size = size();
        if (target.remaining() < size) {
            throw wrongSize("but the buffer has room for " + target.remaining());
        }
        FloatBuffer filled = target.duplicate();
        filled.limit(filled.position() + size);
        blob.host(NativeBlob.Part.DATA, false).get(0, filled);
        target.position(filled.position());
    }

    /**
     * Replaces the gradient.
     *
     * @throws ShapeException unless there are exactly {@link #size()} values
     */
    public void writeGradient(float[] values) {
        write(NativeBlob.Part.DIFF, values);
    }

    /**
     * Adds to the gradient, as a layer must for its parameters.
     *
     * @throws ShapeException unless there are exactly {@link #size()} values
     */
    public void addToGradient(float[] values) {
        float[] sum = readGradient();
        if (values.length != sum.length) {
            throw wrongSize("not " + values.length);
        }
        for (int i = 0; i < sum.length; i++) {
            sum[i] += values[i];
        }
        writeGradient(sum);
    }

    private void write(NativeBlob.Part part, float[] values) {
        checkSize(values.length);
        blob.host(part, true).put(0, values, 0, values.length);
    }

    private void checkSize(int given) {
        if (given != size()) {
            throw wrongSize("not " + given);
        }
    }

    private ShapeException wrongSize(String given) {
        return new ShapeException("a blob of shape " + Arrays.toString(shape()) + " holds " + size() + " values, "
            + given);
    }
}
