package org.ferrocaffe;

import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.Comparator;
import java.util.List;
import java.util.stream.IntStream;

/**
 * Floats with a shape, in row-major order: what a {@link Predictor} takes and gives.
 *
 * <p>A tensor holds no native memory and needs no closing. It wraps the caller's array or buffer without a copy, so
 * one tensor can be refilled and used again.
 */
public final class Tensor {
    private final FloatBuffer values;
    private final int[] shape;

    private Tensor(FloatBuffer values, int[] shape) {
        if (count(shape) != values.remaining()) {
            throw new ShapeException(values.remaining() + " values do not make the shape " + Arrays.toString(shape));
        }
        this.values = values;
        this.shape = shape;
    }

    /**
     * Wraps an array.
     *
     * @throws ShapeException unless the shape has exactly as many elements
     */
    public static Tensor of(float[] values, int... shape) {
        return new Tensor(FloatBuffer.wrap(values), shape.clone());
    }

    /**
     * Wraps what now remains in a buffer. A direct one is fastest in the native byte order.
     *
     * @throws ShapeException unless the shape has exactly as many elements
     */
    public static Tensor of(FloatBuffer values, int... shape) {
        return new Tensor(values.slice(), shape.clone());
    }

    /**
     * Joins tensors along their first axis, as when images make a batch.
     *
     * @throws ShapeException if there are none, or if their other axes differ
     */
    public static Tensor concat(List<Tensor> parts) {
        if (parts.isEmpty() || parts.get(0).shape.length == 0) {
            throw new ShapeException("joining needs at least one tensor, with at least one axis");
        }
        int[] joined = parts.get(0).shape();
        long items = 0;
        for (Tensor part : parts) {
            joined[0] = part.shape.length == 0 ? 0 : part.shape[0];
            if (!Arrays.equals(joined, part.shape)) {
                throw new ShapeException("cannot join a " + parts.get(0) + " and a " + part);
            }
            items += joined[0];
        }
        if (items > Integer.MAX_VALUE) {
            throw new ShapeException("an axis cannot have length " + items);
        }
        joined[0] = (int) items;
        FloatBuffer all = FloatBuffer.allocate(count(joined));
        parts.forEach(part -> all.put(part.buffer()));
        return of(all.array(), joined);
    }

    static int count(int... shape) {
        long count = 1;
        for (int length : shape) {
            count *= length;
            if (length < 0 || count > Integer.MAX_VALUE) {
                throw new ShapeException("the shape " + Arrays.toString(shape) + " has "
                    + (length < 0 ? "a negative length" : "2^31 elements or more"));
            }
        }
        return (int) count;
    }

    /** Returns the length of each axis. */
    public int[] shape() {
        return shape.clone();
    }

    /** Returns the number of values. */
    public int size() {
        return values.remaining();
    }

    /** Returns a copy of the values. */
    public float[] toArray() {
        float[] copy = new float[size()];
        buffer().get(copy);
        return copy;
    }

    /** Returns a buffer over the values themselves, with a position of its own. */
    public FloatBuffer buffer() {
        return values.duplicate();
    }

    /**
     * Returns one item of a batch, over the same values. Its first axis has length 1.
     *
     * @throws IndexOutOfBoundsException if the first axis has no such index
     */
    public Tensor item(int index) {
        if (shape.length == 0 || index < 0 || index >= shape[0]) {
            throw new IndexOutOfBoundsException("a " + this + " has no item " + index);
        }
        int length = size() / shape[0];
        FloatBuffer item = buffer();
        item.position(index * length).limit((index + 1) * length);
        int[] itemShape = shape();
        itemShape[0] = 1;
        return of(item, itemShape);
    }

    /**
     * Returns the indices of the largest values, the largest first and NaN last: the likeliest classes of one
     * {@link #item(int)}. There are fewer than {@code count} if the tensor is smaller.
     */
    public int[] top(int count) {
        if (count < 0) {
            throw new IllegalArgumentException("a count cannot be negative: " + count);
        }
        return IntStream.range(0, size()).boxed().sorted(Comparator.comparingDouble(index -> -values.get(index)))
            .limit(count).mapToInt(Integer::intValue).toArray();
    }

    @Override
    public String toString() {
        return "tensor of shape " + Arrays.toString(shape);
    }
}
