package org.ferrocaffe.javacpp.internal;

import java.nio.FloatBuffer;
import java.util.AbstractList;
import java.util.Arrays;
import org.ferrocaffe.internal.HostBuffer;

/** A repeated float field, unboxed: a model's weights are tens of millions of them. */
final class FloatList extends AbstractList<Object> {
    private float[] values = new float[0];
    private int size;

    @Override
    public int size() {
        return size;
    }

    @Override
    public Object get(int index) {
        HostBuffer.checkRange(index, 1, size);
        return values[index];
    }

    @Override
    public Object set(int index, Object value) {
        Object old = get(index);
        values[index] = (Float) value;
        return old;
    }

    @Override
    public boolean add(Object value) {
        reserve(1);
        values[size++] = (Float) value;
        return true;
    }

    void append(FloatBuffer source) {
        int length = source.remaining();
        reserve(length);
        source.get(values, size, length);
        size += length;
    }

    FloatBuffer asBuffer() {
        return FloatBuffer.wrap(values, 0, size);
    }

    private void reserve(int more) {
        int needed = Math.addExact(size, more);
        if (needed > values.length) {
            values = Arrays.copyOf(values, Math.max(needed, size + size / 2));
        }
    }
}
