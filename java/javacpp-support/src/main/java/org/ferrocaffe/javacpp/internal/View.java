package org.ferrocaffe.javacpp.internal;

import java.nio.ByteBuffer;

/** A checked pointer, which works without JavaCPP's native library. */
interface View {
    /** The bytes from the position to the limit, for use now. */
    ByteBuffer remainingBytes(boolean write);

    /** Throws if those bytes were freed while they were read. */
    default void validateReads() {}
}
