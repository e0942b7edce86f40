package org.ferrocaffe.spark;

import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.CancellationException;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.spark.SparkContext;
import org.apache.spark.resource.ResourceProfile;

/** The cluster's room for tasks. Spark would wait for ever for executors that do not come; this does not. */
final class Slots {
    private static final long POLL_MILLIS = 200;
    /** As many as Spark gives a stage. */
    private static final int ATTEMPTS = 4;

    /** It hears nothing until it is added to the context's listeners. */
    final Heartbeats heartbeats;

    private final SparkContext context;
    private final int seconds;

    Slots(SparkContext context, int seconds) {
        this.context = context;
        this.seconds = seconds;
        heartbeats = new Heartbeats(context);
    }

    /** Whether in use or not. */
    int count() {
        ResourceProfile profile = context.resourceProfileManager().defaultResourceProfile();
        int count = context.maxNumConcurrentTasks(profile);
        if (context.isLocal() || profile.taskResourcesJMap().values().stream().allMatch(need -> need.amount() >= 1)) {
            return count;
        }
        // Spark 3.5 divides by a task's fraction of a GPU twice.
        return Math.min(count, profile.maxTasksPerExecutor(context.getConf()) * Heartbeats.executors(context).size());
    }

    void await(int needed) {
        await(needed, 0);
    }

    private void await(int needed, long waitedMillis) {
        long start = System.nanoTime() - TimeUnit.MILLISECONDS.toNanos(waitedMillis);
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

    /**
     * Runs a job, and gives it up if the cluster is too small for it for too long. It runs again if it returns null, or
     * an executor goes silent: what waits for that one would not notice that it is gone.
     */
    <T> T guard(int needed, Callable<T> job) {
        for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
            T result = attempt(needed, job);
            if (result != null) {
                return result;
            }
        }
        throw new IllegalStateException("training lost an executor in each of " + ATTEMPTS + " attempts at one round");
    }

    private <T> T attempt(int needed, Callable<T> job) {
        String tag = "ferrocaffe-" + UUID.randomUUID();
        // A barrier job that Spark has put off for lack of slots cannot be cancelled, so another thread waits for it.
        FutureTask<T> running = new FutureTask<>(() -> {
            context.addJobTag(tag);
            context.setInterruptOnCancel(true);
            return job.call();
        });
        Background.start("ferrocaffe-job", running);
        try {
            while (!heartbeats.dropSilent()) {
                try {
                    return running.get(POLL_MILLIS, TimeUnit.MILLISECONDS);
                } catch (TimeoutException e) {
                    await(needed);
                }
            }
        } catch (ExecutionException e) {
            throw Background.<RuntimeException>undeclared(e.getCause());
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
            throw new CancellationException("training was interrupted");
        } finally {
            if (!running.isDone()) {
                Background.start("ferrocaffe-cancel", () -> cancel(tag, running));
            }
        }
        await(needed, heartbeats.limitMillis);
        return null;
    }

    private void cancel(String tag, FutureTask<?> running) {
        do {
            context.cancelJobsWithTag(tag);
        } while (Background.pause(POLL_MILLIS) && !running.isDone() && !context.isStopped());
    }
}
