package org.ferrocaffe.internal;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** The engine's reference-counted host memory, and the state word that says whether it is up to date. */
final class NativeView extends Handle {
    NativeView(long id, NativeBlob blob) {
        super(id, blob);
    }

    /** A direct buffer over a range of the floats. Like the state word, it is valid only until the view is closed. */
    ByteBuffer window(int start, int length) {
        return dataBuffer(start, length).order(ByteOrder.nativeOrder());
    }

    ByteBuffer stateWord() {
        return stateBuffer().order(ByteOrder.nativeOrder());
    }

    /**
     * Keeps the memory and its values for as long as a buffer, or a slice or duplicate of it, is reachable. If the view
     * was closed meanwhile this throws, and the buffer is never used.
     */
    ByteBuffer keepValues(ByteBuffer buffer) {
        Reclaimer.claim(buffer, retain());
        return buffer;
    }

    /** Like {@link #keepValues}, but the buffer only stays safe to touch: its pages are freed with the blob. */
    ByteBuffer keepAddresses(ByteBuffer buffer) {
        Reclaimer.claim(buffer, retainAddresses());
        return buffer;
    }

    native int capacity();

    native long dataAddress();

    native void refresh(boolean write);

    native void markEscaped();

    private native long retain();

    private native long retainAddresses();

    private native ByteBuffer dataBuffer(int start, int length);

    private native ByteBuffer stateBuffer();
}
