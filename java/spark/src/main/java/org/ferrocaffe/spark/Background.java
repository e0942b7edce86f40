package org.ferrocaffe.spark;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.IntConsumer;

/** Threads that keep no JVM alive, and that end when they are interrupted. */
final class Background {
    private Background() {}

    static Thread thread(String name, Runnable work) {
        Thread thread = new Thread(work, name);
        thread.setDaemon(true);
        return thread;
    }

    static Thread start(String name, Runnable work) {
        Thread thread = thread(name, work);
        thread.start();
        return thread;
    }

    /** Does each item on one of so many threads, of which the caller is one. The first failure ends it. */
    static void inParallel(int items, int threads, IntConsumer work) {
        AtomicInteger next = new AtomicInteger();
        AtomicReference<Throwable> failure = new AtomicReference<>();
        Runnable share = () -> {
            try {
                for (int item; failure.get() == null && (item = next.getAndIncrement()) < items;) {
                    work.accept(item);
                }
            } catch (Throwable e) {
                failure.compareAndSet(null, e);
            }
        };
        CompletableFuture<?>[] helpers = new CompletableFuture<?>[Math.max(0, Math.min(items, threads) - 1)];
        for (int helper = 0; helper < helpers.length; helper++) {
            helpers[helper] = CompletableFuture.runAsync(share, task -> start("ferrocaffe-helper", task));
        }
        share.run();
        CompletableFuture.allOf(helpers).join();
        if (failure.get() != null) {
            throw Background.<RuntimeException>undeclared(failure.get());
        }
    }

    /** Callers expect Spark's own exceptions, which are checked ones that nothing declares. */
    @SuppressWarnings("unchecked")
    static <E extends Throwable> E undeclared(Throwable cause) throws E {
        throw (E) cause;
    }

    /** Returns false if the thread was interrupted. */
    static boolean pause(long millis) {
        try {
            Thread.sleep(millis);
            return true;
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
            return false;
        }
    }
}
