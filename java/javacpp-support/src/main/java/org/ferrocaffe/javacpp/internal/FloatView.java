package org.ferrocaffe.javacpp.internal;

import java.nio.ByteBuffer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.HostBuffer;
import org.ferrocaffe.internal.NativeBlob;

/** A checked pointer into a blob's host memory. An element access does not cross JNI. */
public final class FloatView extends FloatPointer implements View {
    private final HostBuffer memory;
    private final int size;
    /** The index in the memory that the address points at. */
    private final long origin;

    private FloatView(HostBuffer memory, int size, long origin) {
        super(Anchor.INSTANCE);
        this.memory = memory;
        this.size = size;
        this.origin = origin;
        address = memory.address();
        limit = size;
        capacity = size;
    }

    public static FloatPointer of(NativeBlob blob, NativeBlob.Part part, boolean write) {
        return new FloatView(blob.host(part, write).forPointers(), blob.count(), 0);
    }

    public static FloatPointer of(float[] values) {
        return new FloatView(HostBuffer.copyOf(values), values.length, 0);
    }

    /** The index in the memory of a range that starts at an offset from the position. */
    private int locate(long offset, long length) {
        Pointers.checkOpen(this);
        long start = origin + position + offset;
        HostBuffer.checkRange(start, length, size);
        return (int) start;
    }

    @Override
    public float get(long i) {
        return memory.get(locate(i, 1));
    }

    @Override
    public FloatPointer put(long i, float value) {
        memory.put(locate(i, 1), value);
        return this;
    }

    @Override
    public FloatPointer get(float[] array, int offset, int length) {
        memory.get(locate(0, length), array, offset, length);
        return this;
    }

    @Override
    public FloatPointer put(float[] array, int offset, int length) {
        memory.put(locate(0, length), array, offset, length);
        return this;
    }

    @Override
    public ByteBuffer remainingBytes(boolean write) {
        long length = Pointers.remaining(this, size);
        return memory.bytes(locate(0, length), (int) length, write);
    }

    @Override
    public void validateReads() {
        memory.validateReads();
    }

    @Override
    public ByteBuffer asByteBuffer() {
        long length = Pointers.remaining(this, size);
        return memory.escape(locate(0, length), (int) length);
    }

    @Override
    public int sizeof() {
        return Float.BYTES;
    }

    @Override
    @SuppressWarnings("unchecked")
    public FloatPointer getPointer(long i) {
        FloatView moved = new FloatView(memory, size, origin + i);
        moved.address = address + i * sizeof();
        moved.position = position;
        moved.limit = Math.max(0, limit - i);
        moved.capacity = Math.max(0, capacity - i);
        return moved;
    }

    @Override
    @SuppressWarnings("unchecked")
    public <P extends Pointer> P fill(int value) {
        Pointers.fill(this, value);
        return (P) this;
    }

    @Override
    @SuppressWarnings("unchecked")
    public <P extends Pointer> P put(Pointer source) {
        Pointers.copy(source, this);
        return (P) this;
    }

    @Override
    public boolean releaseReference() {
        setNull();
        return true;
    }
}
