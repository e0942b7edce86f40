package org.ferrocaffe.javacpp.internal;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.IntBuffer;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.HostBuffer;

/** Conversions of arguments, and the operations that all views share. */
public final class Pointers {
    /** Starts the character that stands for a byte which is not UTF-8. */
    private static final char RAW_BYTE = Character.highSurrogate(0x10FE00);
    private static final char REPLACEMENT = '\uFFFD';

    private Pointers() {}

    /** A name or a path as C++ gets it: up to its first NUL. Null stays null. */
    public static String text(String argument) {
        int end = argument == null ? -1 : argument.indexOf('\0');
        return end < 0 ? argument : argument.substring(0, end);
    }

    /** The first bytes of a string, NULs included. */
    public static byte[] bytes(String text, long length) {
        byte[] bytes = bytes(text);
        HostBuffer.checkRange(0, length, bytes.length);
        return Arrays.copyOf(bytes, (int) length);
    }

    public static byte[] bytes(Pointer source, long length) {
        HostBuffer.checkRange(0, length, Integer.MAX_VALUE);
        return length == 0 ? new byte[0] : read(source, (int) length);
    }

    public static byte[] bytes(String text) {
        return text.indexOf(RAW_BYTE) < 0 ? text.getBytes(StandardCharsets.UTF_8) : Engine.get().bytesOf(text);
    }

    public static byte[] bytes(BytePointer text) {
        return text.isNull() ? new byte[0] : text.getStringBytes();
    }

    public static String string(BytePointer text) {
        if (text == null) {
            return null;
        }
        byte[] bytes = bytes(text);
        String decoded = new String(bytes, StandardCharsets.UTF_8);
        return decoded.indexOf(REPLACEMENT) < 0 ? decoded : Engine.get().nameOf(bytes);
    }

    public static int[] ints(IntPointer values) {
        if (values == null) {
            return null;
        }
        int[] array = new int[Math.toIntExact(Math.max(0, values.limit() - values.position()))];
        if (array.length > 0) {
            values.get(array);
        }
        return array;
    }

    public static int[] ints(IntBuffer values) {
        if (values == null) {
            return null;
        }
        int[] array = new int[values.remaining()];
        values.duplicate().get(array);
        return array;
    }

    /** Stores a result at the start of an argument. */
    public static void store(int[] destination, int... values) {
        store(IntBuffer.wrap(destination), values);
    }

    public static void store(IntBuffer destination, int... values) {
        HostBuffer.checkRange(0, values.length, destination.remaining());
        destination.duplicate().put(values);
    }

    public static void store(IntPointer destination, int... values) {
        ByteBuffer bytes = ByteBuffer.allocate(values.length * Integer.BYTES).order(ByteOrder.nativeOrder());
        bytes.asIntBuffer().put(values);
        write(destination, bytes.array());
    }

    /** C's {@code memset}. */
    public static void set(Pointer destination, int value, long length) {
        HostBuffer.checkRange(0, length, Integer.MAX_VALUE);
        fill(bytesAt(destination, (int) length, true), value);
        keepAlive(destination);
    }

    public static byte[] read(Pointer source, int length) {
        ByteBuffer from = bytesAt(source, length, false);
        byte[] bytes = new byte[length];
        from.get(bytes);
        endRead(source);
        return bytes;
    }

    public static void write(Pointer destination, byte[] bytes) {
        bytesAt(destination, bytes.length, true).put(bytes);
        keepAlive(destination);
    }

    private static void endRead(Pointer source) {
        if (source instanceof View) {
            ((View) source).validateReads();
        }
        keepAlive(source);
    }

    /** A plain pointer's buffer does not keep it from being collected; a later use of its lock does. */
    static void keepAlive(Pointer pointer) {
        synchronized (pointer) {
            checkOpen(pointer);
        }
    }

    /** The first bytes at any pointer's position; checked against its limit where it has one. */
    private static ByteBuffer bytesAt(Pointer pointer, int length, boolean write) {
        ByteBuffer bytes;
        if (pointer instanceof View || pointer.limit() > 0) {
            bytes = remainingBytes(pointer, write);
        } else {
            checkUsable(pointer);
            long start = pointer.position() * pointer.sizeof();
            bytes = new BytePointer(pointer).position(start).limit(start + length).asByteBuffer().slice();
        }
        HostBuffer.checkRange(0, length, bytes.remaining());
        bytes.limit(length);
        return bytes;
    }

    private static ByteBuffer remainingBytes(Pointer pointer, boolean write) {
        if (pointer instanceof View) {
            return ((View) pointer).remainingBytes(write);
        }
        checkUsable(pointer);
        return pointer.asByteBuffer().slice();
    }

    private static void checkUsable(Pointer pointer) {
        if (pointer instanceof Proxy) {
            throw new IllegalArgumentException("a " + pointer.getClass().getSimpleName() + " is not an array");
        }
        checkOpen(pointer);
    }

    static void checkOpen(Pointer pointer) {
        if (pointer.isNull()) {
            throw new IllegalStateException("the pointer is null or closed");
        }
    }

    /** The number of elements that JavaCPP's operations on a whole pointer cover: one, if it has no limit. */
    static long remaining(Pointer pointer, long size) {
        return pointer.limit() > 0 ? pointer.limit() - pointer.position() : Math.min(1, size);
    }

    /** The bytes of some elements, counted from the position of a pointer into memory that starts at an address. */
    static ByteBuffer range(Pointer pointer, ByteBuffer memory, long base, long offset, long length) {
        checkOpen(pointer);
        int width = pointer.sizeof();
        long start = (pointer.address() - base) / width + pointer.position() + offset;
        HostBuffer.checkRange(start, length, memory.capacity() / width);
        ByteBuffer range = memory.duplicate();
        range.position((int) start * width).limit((int) (start + length) * width);
        return range.slice().order(ByteOrder.nativeOrder());
    }

    static void fill(View view, int value) {
        fill(view.remainingBytes(true), value);
    }

    private static void fill(ByteBuffer bytes, int value) {
        long pattern = (value & 0xFFL) * 0x0101010101010101L;
        while (bytes.remaining() >= Long.BYTES) {
            bytes.putLong(pattern);
        }
        while (bytes.hasRemaining()) {
            bytes.put((byte) value);
        }
    }

    static void copy(Pointer source, View destination) {
        ByteBuffer from = remainingBytes(source, false);
        ByteBuffer to = destination.remainingBytes(true);
        HostBuffer.checkRange(0, from.remaining(), to.remaining());
        to.put(from);
        endRead(source);
    }
}
