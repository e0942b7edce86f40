package org.ferrocaffe.internal;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;

/**
 * Checked access to a blob's host memory.
 *
 * <p>Each access reads the view's state word through a direct buffer, and calls the engine only when the word says
 * that the GPU has newer values, that it must hear of a write, or that the memory was replaced.
 */
public final class HostBuffer {
    private static final int WRITABLE = 0;
    private static final int READABLE = 1;
    private static final int RETIRED = 3;

    /** A direct buffer holds under 2 GiB and a blob up to 8, so the floats are seen through windows. */
    private static final int WINDOW_BITS = 28;
    private static final int WINDOW = 1 << WINDOW_BITS;

    private static final ByteBuffer ALWAYS_WRITABLE = constantState(WRITABLE);
    private static final ByteBuffer ALWAYS_RETIRED = constantState(RETIRED);

    private final NativeView view;
    private final long address;
    private final int capacity;
    private final ByteBuffer[] bytes;
    private final FloatBuffer[] windows;
    private final FloatBuffer firstWindow;
    private ByteBuffer state;

    HostBuffer(NativeView view) {
        this(view, view.dataAddress(), view.capacity(), windowsOf(view), view.stateWord());
    }

    private HostBuffer(NativeView view, long address, int capacity, ByteBuffer[] bytes, ByteBuffer state) {
        this.view = view;
        this.address = address;
        this.capacity = capacity;
        this.bytes = bytes;
        this.state = state;
        windows = new FloatBuffer[bytes.length];
        for (int i = 0; i < bytes.length; i++) {
            windows[i] = bytes[i].asFloatBuffer();
        }
        firstWindow = windows[0];
    }

    /** A few values that belong to no blob. */
    public static HostBuffer copyOf(float[] values) {
        ByteBuffer memory = ByteBuffer.allocateDirect(values.length * Float.BYTES).order(ByteOrder.nativeOrder());
        memory.asFloatBuffer().put(values);
        long address = Engine.get().addressOf(memory);
        return new HostBuffer(null, address, values.length, new ByteBuffer[] {memory}, ALWAYS_WRITABLE);
    }

    private static ByteBuffer constantState(int state) {
        return ByteBuffer.allocateDirect(Integer.BYTES).order(ByteOrder.nativeOrder()).putInt(0, state);
    }

    private static ByteBuffer[] windowsOf(NativeView view) {
        int capacity = view.capacity();
        ByteBuffer[] windows = new ByteBuffer[(capacity >>> WINDOW_BITS) + 1];
        for (int i = 0; i < windows.length; i++) {
            windows[i] = view.window(i * WINDOW, Math.min(WINDOW, capacity - i * WINDOW));
        }
        return windows;
    }

    public long address() {
        return address;
    }

    int capacity() {
        return capacity;
    }

    public float get(int index) {
        prepare(READABLE);
        return index < WINDOW ? firstWindow.get(index) : windows[index >>> WINDOW_BITS].get(index % WINDOW);
    }

    public void put(int index, float value) {
        prepare(WRITABLE);
        if (index < WINDOW) {
            firstWindow.put(index, value);
        } else {
            windows[index >>> WINDOW_BITS].put(index % WINDOW, value);
        }
    }

    public void get(int start, float[] array, int offset, int length) {
        copy(start, array, offset, length, READABLE);
    }

    public void put(int start, float[] array, int offset, int length) {
        copy(start, array, offset, length, WRITABLE);
    }

    private void copy(int start, float[] array, int offset, int length, int access) {
        checkRange(offset, length, array.length);
        checkRange(start, length, capacity);
        prepare(access);
        int done = 0;
        while (done < length) {
            FloatBuffer window = windows[(start + done) >>> WINDOW_BITS].duplicate();
            window.position((start + done) % WINDOW);
            int part = Math.min(length - done, window.remaining());
            if (access == WRITABLE) {
                window.put(array, offset + done, part);
            } else {
                window.get(array, offset + done, part);
            }
            done += part;
        }
        // Java 8's buffers do not keep themselves reachable during a bulk copy; this later use of the memory does.
        prepare(access);
    }

    /** The bytes of a range of floats, for use now. */
    public ByteBuffer bytes(int start, int length, boolean write) {
        checkRange(start, length, capacity);
        prepare(write ? WRITABLE : READABLE);
        if (start + length <= WINDOW) {
            ByteBuffer range = bytes[0].duplicate();
            range.position(start * Float.BYTES).limit((start + length) * Float.BYTES);
            return range.slice().order(ByteOrder.nativeOrder());
        }
        if (length > Integer.MAX_VALUE / Float.BYTES) {
            throw new IllegalArgumentException(length + " floats do not fit in one buffer; set a smaller limit");
        }
        return view.window(start, length);
    }

    /** The bytes of a range of floats, for a caller who may read and write them unchecked from now on. */
    public ByteBuffer escape(int start, int length) {
        ByteBuffer range = bytes(start, length, true);
        if (view != null) {
            view.markEscaped();
        }
        return range;
    }

    private void prepare(int access) {
        if (state.getInt(0) > access) {
            view.refresh(access == WRITABLE);
        }
    }

    public static void checkRange(long start, long length, long size) {
        if (start < 0 || length < 0 || start > size - length) {
            throw new IndexOutOfBoundsException(length + " elements from index " + start + " do not fit in " + size);
        }
    }

    /** Makes later accesses throw. The memory stays until no buffer over it is reachable. */
    void close() {
        state = ALWAYS_RETIRED;
        view.close();
    }
}
