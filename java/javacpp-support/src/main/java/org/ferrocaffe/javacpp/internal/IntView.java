package org.ferrocaffe.javacpp.internal;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.HostBuffer;

/** A checked pointer to a copy of some integers. */
public final class IntView extends IntPointer implements View {
    private final ByteBuffer memory;
    private final long base;

    private IntView(ByteBuffer memory, long base) {
        super(Anchor.INSTANCE);
        this.memory = memory;
        this.base = base;
        address = base;
        limit = memory.capacity() / Integer.BYTES;
        capacity = limit;
    }

    public static IntPointer of(int[] values) {
        ByteBuffer memory = HostBuffer.allocateDirect(values.length * Integer.BYTES).order(ByteOrder.nativeOrder());
        memory.asIntBuffer().put(values);
        return new IntView(memory, Engine.get().addressOf(memory));
    }

    private ByteBuffer range(long offset, long length) {
        return Pointers.range(this, memory, base, offset, length);
    }

    @Override
    public int get(long i) {
        return range(i, 1).getInt();
    }

    @Override
    public IntPointer put(long i, int value) {
        range(i, 1).putInt(value);
        return this;
    }

    @Override
    public IntPointer get(int[] array, int offset, int length) {
        range(0, length).asIntBuffer().get(array, offset, length);
        return this;
    }

    @Override
    public IntPointer put(int[] array, int offset, int length) {
        range(0, length).asIntBuffer().put(array, offset, length);
        return this;
    }

    @Override
    public ByteBuffer remainingBytes(boolean write) {
        return asByteBuffer();
    }

    @Override
    public ByteBuffer asByteBuffer() {
        return range(0, Pointers.remaining(this, memory.capacity()));
    }

    @Override
    public int sizeof() {
        return Integer.BYTES;
    }

    @Override
    @SuppressWarnings("unchecked")
    public IntPointer getPointer(long i) {
        IntView moved = new IntView(memory, base);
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
