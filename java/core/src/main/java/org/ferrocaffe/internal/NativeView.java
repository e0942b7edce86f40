package org.ferrocaffe.internal;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** The engine's reference-counted host memory, and the state word that says whether it is up to date. */
final class NativeView extends Handle {
    NativeView(long id, NativeBlob blob) {
        super(id, blob);
    }

    /** A direct buffer over a range of the floats. */
    ByteBuffer window(int start, int length) {
        return pin(dataBuffer(start, length));
    }

    ByteBuffer stateWord() {
        return pin(stateBuffer());
    }

    /**
     * Gives a buffer its own reference to the memory. Its slices and duplicates keep it, and so the memory, alive.
     * If the view was closed meanwhile this throws, and the buffer is never used.
     */
    private ByteBuffer pin(ByteBuffer buffer) {
        Reclaimer.claim(buffer, retain());
        return buffer.order(ByteOrder.nativeOrder());
    }

    native int capacity();

    native long dataAddress();

    native void refresh(boolean write);

    native void markEscaped();

    private native long retain();

    private native ByteBuffer dataBuffer(int start, int length);

    private native ByteBuffer stateBuffer();
}
