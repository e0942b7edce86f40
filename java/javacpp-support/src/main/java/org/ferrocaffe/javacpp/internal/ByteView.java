package org.ferrocaffe.javacpp.internal;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.HostBuffer;

/** A checked pointer to a copy of a string. A zero follows it, for native code that expects one. */
public final class ByteView extends BytePointer implements View {
    private ByteBuffer memory;
    private long base;
    /** Casts of this pointer may still read them. */
    private final List<ByteBuffer> outgrown = new ArrayList<>(0);

    private ByteView(ByteBuffer memory, long base) {
        super(Anchor.INSTANCE);
        show(memory, base);
    }

    private void show(ByteBuffer newMemory, long newBase) {
        memory = newMemory;
        base = newBase;
        address = base;
        position = 0;
        capacity = memory.capacity();
        limit = capacity - 1;
    }

    public static BytePointer of(byte[] bytes) {
        ByteBuffer memory = HostBuffer.allocateDirect(bytes.length + 1);
        memory.duplicate().put(bytes);
        return new ByteView(memory, Engine.get().addressOf(memory));
    }

    public static BytePointer of(String text) {
        return of(Pointers.bytes(text));
    }

    /** Makes an argument that stands for a {@code std::string*} hold these bytes. It grows if it must. */
    public static void assign(BytePointer string, byte[] bytes) {
        if (bytes.length > 0 && !string.isNull() && string.capacity() - string.position() >= bytes.length) {
            string.put(bytes, 0, bytes.length).limit(string.position() + bytes.length);
        } else if (string instanceof ByteView) {
            ByteView grown = (ByteView) of(bytes);
            ((ByteView) string).outgrown.add(((ByteView) string).memory);
            ((ByteView) string).show(grown.memory, grown.base);
        } else {
            Anchor.repoint(string, of(bytes));
        }
    }

    private ByteBuffer range(long offset, long length) {
        return Pointers.range(this, memory, base, offset, length);
    }

    @Override
    public byte get(long i) {
        return range(i, 1).get();
    }

    @Override
    public BytePointer put(long i, byte value) {
        range(i, 1).put(value);
        return this;
    }

    @Override
    public BytePointer get(byte[] array, int offset, int length) {
        range(0, length).get(array, offset, length);
        return this;
    }

    @Override
    public BytePointer put(byte[] array, int offset, int length) {
        range(0, length).put(array, offset, length);
        return this;
    }

    @Override
    public byte[] getStringBytes() {
        ByteBuffer rest = asByteBuffer();
        byte[] bytes = new byte[rest.remaining()];
        rest.get(bytes);
        return bytes;
    }

    /** Always UTF-8, which is how strings are stored, whatever the platform's default. */
    @Override
    public String getString() {
        return Pointers.string(this);
    }

    @Override
    public ByteBuffer remainingBytes(boolean write) {
        return asByteBuffer();
    }

    @Override
    public ByteBuffer asByteBuffer() {
        return range(0, limit - position);
    }

    @Override
    public int sizeof() {
        return Byte.BYTES;
    }

    @Override
    @SuppressWarnings("unchecked")
    public BytePointer getPointer(long i) {
        ByteView moved = new ByteView(memory, base);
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
