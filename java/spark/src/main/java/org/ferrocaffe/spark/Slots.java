package org.ferrocaffe.spark;

import java.util.UUID;
import java.util.concurrent.CancellationException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Supplier;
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
        if (!comeInTime(needed)) {
            throw shortage(needed, null);
        }
    }

    private boolean comeInTime(int needed) {
        long start = System.nanoTime();
        while (count() < needed) {
            if (System.nanoTime() - start > TimeUnit.SECONDS.toNanos(seconds)) {
                return false;
            }
            if (!Background.pause(POLL_MILLIS)) {
                throw new CancellationException("training was interrupted");
            }
        }
        return true;
    }

    /** Runs a job, and ends it if the cluster is too small for it for too long. */
    <T> T guard(int needed, Supplier<T> job) {
        String tag = "ferrocaffe-" + UUID.randomUUID();
        AtomicBoolean starved = new AtomicBoolean();
        Thread watcher = Background.start("ferrocaffe-slots", () -> {
            try {
                while (Background.pause(POLL_MILLIS)) {
                    if (starved.get() || !comeInTime(needed)) {
                        starved.set(true);
                        context.cancelJobsWithTag(tag);
                    }
                }
            } catch (CancellationException e) {
                // The job has ended.
            }
        });
        context.addJobTag(tag);
        try {
            return job.get();
        } catch (Exception e) {
            // Spark throws checked exceptions without declaring them.
            if (starved.get()) {
                throw shortage(needed, e);
            }
            throw e;
        } finally {
            watcher.interrupt();
            context.removeJobTag(tag);
        }
    }

    private IllegalStateException shortage(int needed, Exception cause) {
        return new IllegalStateException("training needs slots for " + needed + " tasks at once, but for " + seconds
            + " s the cluster has had only " + count() + ": executors were lost or never came. Lower numWorkers, or "
            + "raise slotTimeout", cause);
    }
}
