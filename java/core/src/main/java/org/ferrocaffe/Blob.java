package org.ferrocaffe;

import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.stream.Collectors;
import org.ferrocaffe.internal.HostBuffer;
import org.ferrocaffe.internal.NativeBlob;

/**
 * An array of floats in a net, in row-major order (N, C, H, W for images), and its gradient.
 *
 * <p>A blob keeps its net from being collected, and is closed with it.
 */
public final class Blob {
    /** Floats copied at a time: a buffer holds fewer than a blob can. */
    private static final int BLOCK = 1 << 26;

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
        int size = source.remaining();
        checkSize(size);
        HostBuffer host = blob.host(NativeBlob.Part.DATA, true);
        for (int done = 0; done < size;) {
            int length = Math.min(BLOCK, size - done);
            source.limit(source.position() + length);
            host.bytes(done, length, true).asFloatBuffer().put(source);
            done += length;
        }
        keepAlive(host);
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
        HostBuffer host = blob.host(NativeBlob.Part.DATA, false);
        for (int done = 0; done < size;) {
            int length = Math.min(BLOCK, size - done);
            target.put(host.bytes(done, length, false).asFloatBuffer());
            done += length;
        }
        keepAlive(host);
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

    /** Java 8's buffers do not keep themselves reachable during a bulk copy; this later use of the memory does. */
    private static void keepAlive(HostBuffer host) {
        host.bytes(0, 0, false);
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
