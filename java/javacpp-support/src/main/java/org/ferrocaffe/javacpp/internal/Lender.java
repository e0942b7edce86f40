package org.ferrocaffe.javacpp.internal;

import java.nio.FloatBuffer;
import org.bytedeco.javacpp.FloatPointer;

/**
 * Floats that a caller has lent, from the position that the pointer or buffer had then. It keeps them alive.
 *
 * <p>The engine never gets their address, since the caller could free them in the middle of a pass.
 */
public abstract class Lender {
    public static Lender of(FloatPointer pointer) {
        return new OfPointer(pointer);
    }

    public static Lender of(FloatBuffer buffer) {
        return new OfBuffer(buffer.slice());
    }

    public static Lender of(float[] values) {
        return new OfBuffer(FloatBuffer.wrap(values));
    }

    /** {@code Long.MAX_VALUE} if it is unknown. */
    abstract long size();

    abstract void read(long start, float[] values, int length);

    abstract void write(long start, float[] values, int length);

    boolean isReadOnly() {
        return false;
    }

    final void require(long needed, String what) {
        if (size() < needed) {
            throw new IllegalArgumentException(needed + " floats are needed for " + what + ", but there are " + size());
        }
    }

    private static final class OfPointer extends Lender {
        private final FloatPointer lent;
        /** The caller goes on moving the position of the original. */
        private final FloatPointer cursor;
        private final long origin;
        private final long size;

        OfPointer(FloatPointer lent) {
            Pointers.checkOpen(lent);
            this.lent = lent;
            cursor = lent instanceof FloatView ? ((FloatView) lent).getPointer(0)
                : lent instanceof GpuView ? ((GpuView) lent).getPointer(0) : new FloatPointer(lent);
            origin = lent.position();
            // Programs leave the limit wherever their latest fill or copy needed it.
            long end = Math.max(lent.limit(), lent.capacity());
            size = origin < 0 ? 0 : end > 0 || lent instanceof View ? end - origin : Long.MAX_VALUE;
        }

        private FloatPointer at(long start) {
            if (lent.isNull()) {
                throw new IllegalStateException("the pointer that was given to set_cpu_data or Reset has been freed");
            }
            return cursor.position(origin + start);
        }

        @Override
        long size() {
            return size;
        }

        @Override
        void read(long start, float[] values, int length) {
            at(start).get(values, 0, length);
        }

        @Override
        void write(long start, float[] values, int length) {
            at(start).put(values, 0, length);
        }
    }

    private static final class OfBuffer extends Lender {
        private final FloatBuffer buffer;

        OfBuffer(FloatBuffer buffer) {
            this.buffer = buffer;
        }

        @Override
        long size() {
            return buffer.capacity();
        }

        @Override
        boolean isReadOnly() {
            return buffer.isReadOnly();
        }

        @Override
        void read(long start, float[] values, int length) {
            buffer.position((int) start);
            buffer.get(values, 0, length);
        }

        @Override
        void write(long start, float[] values, int length) {
            if (!buffer.isReadOnly()) {
                buffer.position((int) start);
                buffer.put(values, 0, length);
            }
        }
    }
}
