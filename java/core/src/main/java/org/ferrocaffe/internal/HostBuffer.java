package org.ferrocaffe.internal;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.StampedLock;
import org.ferrocaffe.OutOfMemoryException;

/**
 * Checked access to a blob's host memory.
 *
 * <p>Each access reads the view's state word through a direct buffer, and calls the engine only when the word says
 * that the GPU has newer values, that it must hear of a write, or that the memory was replaced.
 *
 * <p>Closing frees the memory as soon as no bulk copy is in progress. Accesses to single elements are too short to be
 * counted, and a pointer can be cast unseen; so for those the addresses stay valid until the buffers are collected.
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
    /** The copies in progress, and one more until it is closed. */
    private final AtomicInteger users = new AtomicInteger(1);
    /** Closing takes it for good. Uncounted reads are optimistic: they validate this stamp afterwards. */
    private final StampedLock closing = new StampedLock();
    private final long stamp = closing.tryOptimisticRead();
    private ByteBuffer state;
    /** Why it is closed, or null. */
    private volatile String refusal;
    private boolean keepsAddresses;
    /** The first window once more, for slices that keep the values. */
    private ByteBuffer escaped;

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
        ByteBuffer memory = allocateDirect(values.length * Float.BYTES).order(ByteOrder.nativeOrder());
        memory.asFloatBuffer().put(values);
        long address = Engine.get().addressOf(memory);
        return new HostBuffer(null, address, values.length, new ByteBuffer[] {memory}, ALWAYS_WRITABLE);
    }

    /** A direct buffer. It fails as the engine's memory does. */
    public static ByteBuffer allocateDirect(int bytes) {
        try {
            return ByteBuffer.allocateDirect(bytes);
        } catch (OutOfMemoryError e) {
            throw new OutOfMemoryException("out of host memory: " + e.getMessage());
        }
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

    /** Must precede any access but a bulk copy. */
    public synchronized HostBuffer forPointers() {
        checkOpen();
        if (view != null && !keepsAddresses) {
            view.keepAddresses(state);
            for (ByteBuffer window : bytes) {
                view.keepAddresses(window);
            }
            keepsAddresses = true;
        }
        return this;
    }

    public float get(int index) {
        prepare(READABLE);
        float value = index < WINDOW ? firstWindow.get(index) : windows[index >>> WINDOW_BITS].get(index % WINDOW);
        validateReads();
        return value;
    }

    /** Throws if another thread may have freed the pages that this one has just read. */
    public void validateReads() {
        // A volatile read would not do: the JIT and Arm's processors may move earlier loads past it.
        if (!closing.validate(stamp)) {
            checkOpen();
        }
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
        checkRange(offset, length, array.length);
        get(start, FloatBuffer.wrap(array, offset, length));
    }

    public void put(int start, float[] array, int offset, int length) {
        checkRange(offset, length, array.length);
        put(start, FloatBuffer.wrap(array, offset, length));
    }

    /** Fills what remains of the target. */
    public void get(int start, FloatBuffer target) {
        copy(start, target, READABLE);
    }

    /** Takes what remains of the source. */
    public void put(int start, FloatBuffer source) {
        copy(start, source, WRITABLE);
    }

    private void copy(int start, FloatBuffer other, int access) {
        int length = other.remaining();
        checkRange(start, length, capacity);
        if (users.getAndUpdate(count -> count == 0 ? 0 : count + 1) == 0) {
            checkOpen();
        }
        try {
            prepare(access);
            // A fence: Arm may read the values before the word by which another thread said that they are there.
            users.addAndGet(0);
            for (int done = 0; done < length;) {
                FloatBuffer window = windows[(start + done) >>> WINDOW_BITS].duplicate();
                window.position((start + done) % WINDOW);
                int part = Math.min(length - done, window.remaining());
                window.limit(window.position() + part);
                other.limit(other.position() + part);
                if (access == WRITABLE) {
                    window.put(other);
                } else {
                    other.put(window);
                }
                done += part;
            }
            // A pass on another thread may have taken the values meanwhile.
            prepare(access);
        } finally {
            leave();
        }
    }

    private void leave() {
        if (users.decrementAndGet() == 0) {
            view.close();
        }
    }

    /** The bytes of a range of floats, for use now. Reads of them must be {@linkplain #validateReads validated}. */
    public ByteBuffer bytes(int start, int length, boolean write) {
        checkRange(start, length, capacity);
        prepare(write ? WRITABLE : READABLE);
        return start + length <= WINDOW ? slice(bytes[0], start, length) : view.keepAddresses(window(start, length));
    }

    /** The bytes of a range of floats, for a caller who may read and write them unchecked from now on. */
    public synchronized ByteBuffer escape(int start, int length) {
        if (view == null) {
            return bytes(start, length, true);
        }
        checkRange(start, length, capacity);
        checkOpen();
        view.markEscaped();
        if (start + length > WINDOW) {
            return view.keepValues(window(start, length));
        }
        if (escaped == null) {
            escaped = view.keepValues(view.window(0, Math.min(capacity, WINDOW)));
        }
        return slice(escaped, start, length);
    }

    private static ByteBuffer slice(ByteBuffer first, int start, int length) {
        ByteBuffer range = first.duplicate();
        range.position(start * Float.BYTES).limit((start + length) * Float.BYTES);
        return range.slice().order(ByteOrder.nativeOrder());
    }

    private ByteBuffer window(int start, int length) {
        if (length > Integer.MAX_VALUE / Float.BYTES) {
            throw new IllegalArgumentException(length + " floats do not fit in one buffer; set a smaller limit");
        }
        return view.window(start, length);
    }

    private void prepare(int access) {
        if (state.getInt(0) > access) {
            checkOpen();
            view.refresh(access == WRITABLE);
        }
    }

    private void checkOpen() {
        String cause = refusal;
        if (cause != null) {
            throw new IllegalStateException(cause);
        }
    }

    public static void checkRange(long start, long length, long size) {
        if (start < 0 || length < 0 || start > size - length) {
            throw new IndexOutOfBoundsException(length + " elements from index " + start + " do not fit in " + size);
        }
    }

    boolean isRetired() {
        return state.getInt(0) == RETIRED;
    }

    /** Closes it if the blob has grown out of this memory, and says so. It must be open. */
    boolean closeIfRetired() {
        boolean retired = isRetired();
        if (retired) {
            close("the blob was reshaped beyond its capacity; take a new pointer from it");
        }
        return retired;
    }

    /** Makes later accesses throw, and frees the memory unless an escaped buffer is reachable. */
    void close() {
        close("the blob has been closed");
    }

    private synchronized void close(String cause) {
        if (refusal == null) {
            refusal = cause;
            closing.writeLock();
            state = ALWAYS_RETIRED;
            escaped = null;
            leave();
        }
    }
}
