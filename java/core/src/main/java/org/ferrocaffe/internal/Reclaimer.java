package org.ferrocaffe.internal;

import java.lang.ref.PhantomReference;
import java.lang.ref.Reference;
import java.lang.ref.ReferenceQueue;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicLong;
import java.util.logging.Level;

/**
 * Releases the table entries of collected objects: Java 8 has no {@code Cleaner}.
 *
 * <p>The thread that waits for them is the library's, since one that ran this class would keep its loader alive.
 */
final class Reclaimer {
    private static final long SMALLEST_BUDGET = 256L << 20;
    /** Stands for what the engine cannot count: the streams, graphs and library handles of a net on a GPU. */
    private static final long HIDDEN_BYTES_OF_A_NET = 4L << 20;
    private static final long QUEUE_DELAY_MILLIS = 10;

    private static final ReferenceQueue<Object> COLLECTED = new ReferenceQueue<>();
    private static final Set<Claim> CLAIMS = ConcurrentHashMap.newKeySet();
    private static final AtomicLong HIDDEN_BYTES = new AtomicLong();

    private static long budget = SMALLEST_BUDGET;

    private Reclaimer() {}

    /** The queue whose claims the library's thread runs, and what arrives there once the class loader is gone. */
    static Object[] queueAndEnd() {
        return new Object[] {COLLECTED, new PhantomReference<Object>(Reclaimer.class, COLLECTED)};
    }

    /** Ties a table entry to the life of an object. */
    static final class Claim extends PhantomReference<Object> implements Runnable {
        private final long id;
        private final long hiddenBytes;

        private Claim(Object holder, long id) {
            super(holder, COLLECTED);
            this.id = id;
            boolean hasNet = holder instanceof NativeNet || holder instanceof NativePredictor
                || holder instanceof NativeImageModel || holder instanceof NativeServer;
            hiddenBytes = hasNet ? HIDDEN_BYTES_OF_A_NET : 0;
            HIDDEN_BYTES.addAndGet(hiddenBytes);
        }

        void release() {
            if (CLAIMS.contains(this)) {
                // First, so that the claim stays if there is no memory for the call.
                Engine.get().release(id);
                if (CLAIMS.remove(this)) {
                    clear();
                    HIDDEN_BYTES.addAndGet(-hiddenBytes);
                }
            }
        }

        @Override
        public void run() {
            try {
                release();
            } catch (RuntimeException e) {
                Engine.LOG.log(Level.WARNING, "cannot free a collected object", e);
            }
        }
    }

    static Claim claim(Object holder, long id) {
        Claim claim = new Claim(holder, id);
        CLAIMS.add(claim);
        return claim;
    }

    /**
     * Collects garbage whenever native memory has doubled, for the sake of objects that nobody closes. The JVM cannot
     * see that memory, so with an idle heap it would never collect the small objects that hold it.
     */
    static synchronized void relievePressure() {
        long live = liveBytes();
        if (live <= budget) {
            budget = Math.max(SMALLEST_BUDGET, Math.min(budget, 2 * live));
            return;
        }
        System.gc();
        try {
            for (Reference<?> next = COLLECTED.remove(QUEUE_DELAY_MILLIS); next != null;
                    next = COLLECTED.remove(QUEUE_DELAY_MILLIS)) {
                ((Claim) next).release();
            }
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
        budget = Math.max(SMALLEST_BUDGET, 2 * liveBytes());
    }

    private static long liveBytes() {
        return Engine.get().liveBytes() + HIDDEN_BYTES.get();
    }
}
