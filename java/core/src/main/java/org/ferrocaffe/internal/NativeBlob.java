package org.ferrocaffe.internal;

/** The engine's blob. */
public final class NativeBlob extends Handle {
    /** The two arrays of a blob. */
    public enum Part {
        DATA, DIFF
    }

    private final HostBuffer[] buffers = new HostBuffer[Part.values().length];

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
        long id = known == null
            ? hostView(part == Part.DIFF, write, 0, -1)
            : hostView(part == Part.DIFF, write, known.address(), known.capacity());
        if (id != 0) {
            buffers[part.ordinal()] = new HostBuffer(new NativeView(id, this));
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
    public synchronized void close() {
        super.close();
        for (int i = 0; i < buffers.length; i++) {
            if (buffers[i] != null) {
                buffers[i].close();
                buffers[i] = null;
            }
        }
    }
}
