package org.ferrocaffe.spark;

import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.CancellationException;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.spark.SparkContext;

/** The cluster's room for tasks. Spark would wait for ever for executors that do not come; this does not. */
final class Slots {
    private static final long POLL_MILLIS = 200;

    private final SparkContext context;
    private final int seconds;

    Slots(SparkContext context, int seconds) {
        this.context = context;
        this.seconds = seconds;
    }

    /** Whether in use or not. */
    int count() {
        return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile());
    }

    void await(int needed) {
        long start = System.nanoTime();
        while (count() < needed) {
            if (System.nanoTime() - start > TimeUnit.SECONDS.toNanos(seconds)) {
                throw new IllegalStateException("training needs slots for " + needed + " tasks at once, but for "
                    + seconds + " s the cluster has had only " + count() + ": executors were lost or never came. "
                    + "Lower numWorkers, or raise slotTimeout");
            }
            if (!Background.pause(POLL_MILLIS)) {
                throw new CancellationException("training was interrupted");
            }
        }
    }

    /** Runs a job, and gives it up if the cluster is too small for it for too long. */
    <T> T guard(int needed, Callable<T> job) {
        String tag = "ferrocaffe-" + UUID.randomUUID();
        // A barrier job that Spark has put off for lack of slots cannot be cancelled, so another thread waits for it.
        FutureTask<T> running = new FutureTask<>(() -> {
            context.addJobTag(tag);
            return job.call();
        });
        Background.start("ferrocaffe-job", running);
        try {
            while (true) {
                try {
                    return running.get(POLL_MILLIS, TimeUnit.MILLISECONDS);
                } catch (TimeoutException e) {
                    await(needed);
                }
            }
        } catch (ExecutionException e) {
            throw Slots.<RuntimeException>undeclared(e.getCause());
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
            throw new CancellationException("training was interrupted");
        } finally {
            if (!running.isDone()) {
                Background.start("ferrocaffe-cancel", () -> cancel(tag, running));
            }
        }
    }

    private void cancel(String tag, FutureTask<?> running) {
        do {
            context.cancelJobsWithTag(tag);
        } while (Background.pause(POLL_MILLIS) && !running.isDone() && !context.isStopped());
    }

    /** Callers expect Spark's own exceptions, which are checked ones that nothing declares. */
    @SuppressWarnings("unchecked")
    private static <E extends Throwable> E undeclared(Throwable cause) throws E {
        throw (E) cause;
    }
}
