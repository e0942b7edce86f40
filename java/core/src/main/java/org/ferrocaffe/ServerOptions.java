package org.ferrocaffe;

import java.time.Duration;
import java.util.Objects;
import java.util.concurrent.Executor;
import java.util.concurrent.ForkJoinPool;

/** How a {@link Server} works. Immutable: each {@code with} method returns a changed copy. */
public final class ServerOptions {
    private static final Duration MAX_DELAY = Duration.ofHours(1);

    /** 0 leaves the choice to the library. */
    final int workers;
    final int maxBatch;
    final Duration maxDelay;
    final int queueCapacity;
    final Executor executor;

    private ServerOptions(int workers, int maxBatch, Duration maxDelay, int queueCapacity, Executor executor) {
        this.workers = workers;
        this.maxBatch = maxBatch;
        this.maxDelay = maxDelay;
        this.queueCapacity = queueCapacity;
        this.executor = executor;
    }

    /** Returns no batching, a queue of 1,024 requests, and a worker for each core up to 16, or three on a GPU. */
    public static ServerOptions defaults() {
        // Given the pool itself, CompletableFuture starts a thread for each task on a host with two cores.
        return new ServerOptions(0, 1, Duration.ZERO, 1024, ForkJoinPool.commonPool()::execute);
    }

    /** Chooses how many passes may run at once. Each worker that has had work keeps the memory of a predictor. */
    public ServerOptions withWorkers(int count) {
        return new ServerOptions(positive(count, "the number of workers"), maxBatch, maxDelay, queueCapacity, executor);
    }

    /**
     * Joins waiting requests of equal shapes into one pass, where that changes no result.
     *
     * @param largestBatch the most items, along the first axis, in a pass of several requests
     * @param longestWait how long a request waits for others although a worker is idle; with zero, batches form only
     *     while all workers are busy
     */
    public ServerOptions withBatching(int largestBatch, Duration longestWait) {
        if (longestWait.isNegative() || longestWait.compareTo(MAX_DELAY) > 0) {
            throw new IllegalArgumentException("the longest wait is " + longestWait + "; expected zero to an hour");
        }
        int items = positive(largestBatch, "the largest batch");
        return new ServerOptions(workers, items, longestWait, queueCapacity, executor);
    }

    /** Chooses how many requests may wait. Each holds a copy of its inputs. */
    public ServerOptions withQueueCapacity(int requests) {
        return new ServerOptions(workers, maxBatch, maxDelay, positive(requests, "the queue's capacity"), executor);
    }

    /**
     * Chooses where futures are completed, and so where their dependent stages run: by default in the common
     * {@link ForkJoinPool}. The executor is called by a worker, so it should not block.
     */
    public ServerOptions withExecutor(Executor newExecutor) {
        Objects.requireNonNull(newExecutor, "executor");
        return new ServerOptions(workers, maxBatch, maxDelay, queueCapacity, newExecutor);
    }

    private static int positive(int value, String what) {
        if (value < 1) {
            throw new IllegalArgumentException(what + " is " + value + ", but must be at least 1");
        }
        return value;
    }
}
