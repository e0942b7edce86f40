package org.ferrocaffe.internal;

import java.util.Arrays;
import java.util.Collections;
import java.util.Set;
import java.util.WeakHashMap;

/** The engine's blob. */
public final class NativeBlob extends Handle {
    /** The two arrays of a blob. */
    public enum Part {
        DATA, DIFF
    }

    private final HostBuffer[] buffers = new HostBuffer[Part.values().length];
    /** The present buffers, and the earlier ones that a pointer may still use. */
    private final Set<HostBuffer> open = Collections.newSetFromMap(new WeakHashMap<>(0));

    NativeBlob(long id, Handle owner) {
        super(id, owner);
    }

    public static NativeBlob create(int[] shape) {
        Engine engine = Engine.get();
        Reclaimer.relievePressure();
        return new NativeBlob(engine.newBlob(shape), null);
    }

    /** No axes and, unlike a scalar, no elements. */
    public static NativeBlob createEmpty() {
        return new NativeBlob(Engine.get().newEmptyBlob(), null);
    }

    public native int[] shape();

    public native int count();

    public native void reshape(int[] shape);

    public native void copyFrom(NativeBlob source, boolean diff, boolean reshape);

    /** Brings the host copy up to date and returns it; with {@code write}, also marks it as the newest. */
    public synchronized HostBuffer host(Part part, boolean write) {
        HostBuffer known = buffers[part.ordinal()];
        // A blob that shares its memory keeps it when another outgrows it, but needs a new view.
        long id = known == null || known.isRetired()
            ? hostView(part == Part.DIFF, write, 0, -1)
            : hostView(part == Part.DIFF, write, known.address(), known.capacity());
        if (id != 0) {
            buffers[part.ordinal()] = new HostBuffer(new NativeView(id, this));
            open.add(buffers[part.ordinal()]);
            open.removeIf(HostBuffer::closeIfRetired);
        }
        return buffers[part.ordinal()];
    }

    public float[] toArray(Part part) {
        float[] values = new float[count()];
        host(part, false).get(0, values, 0, values.length);
        return values;
    }

    /** Returns a new view, or 0 if the known one still covers the elements. */
    private native long hostView(boolean diff, boolean write, long knownAddress, int knownCapacity);

    @Override
    public void close() {
        super.close();
        synchronized (this) {
            open.forEach(HostBuffer::close);
            open.clear();
            Arrays.fill(buffers, null);
        }
    }
}
