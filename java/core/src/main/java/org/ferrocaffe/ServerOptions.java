package org.ferrocaffe;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.Executor;
import java.util.concurrent.ForkJoinPool;
import org.ferrocaffe.internal.NativePreprocessor;

/** How a {@link Server} works. Immutable: each {@code with} method returns a changed copy. */
public final class ServerOptions {
    private static final Duration MAX_DELAY = Duration.ofHours(1);

    /** 0 leaves the choice to the library. */
    final int workers;
    final int maxBatch;
    final Duration maxDelay;
    final int queueCapacity;
    final Executor executor;
    final Photos photos;

    /** The arguments of a classifier or a detector. */
    static final class Photos {
        /** Null if the server takes no photos. */
        final NativePreprocessor steps;
        final List<String> labels;
        final String output;

        private Photos(NativePreprocessor steps, List<String> labels, String output) {
            this.steps = steps;
            this.labels = new ArrayList<>(labels);
            this.output = output;
        }
    }

    private ServerOptions(
        int workers, int maxBatch, Duration maxDelay, int queueCapacity, Executor executor, Photos photos) {
        this.workers = workers;
        this.maxBatch = maxBatch;
        this.maxDelay = maxDelay;
        this.queueCapacity = queueCapacity;
        this.executor = executor;
        this.photos = photos;
    }

    /** Returns no batching, a queue of 1,024 requests, and a worker for each core up to 16, or three on a GPU. */
    public static ServerOptions defaults() {
        Photos noPhotos = new Photos(null, Collections.emptyList(), null);
        // Given the pool itself, CompletableFuture starts a thread for each task on a host with two cores.
        return new ServerOptions(0, 1, Duration.ZERO, 1024, ForkJoinPool.commonPool()::execute, noPhotos);
    }

    /** Chooses how many passes may run at once. Each worker that has had work keeps the memory of a predictor. */
    public ServerOptions withWorkers(int count) {
        requirePositive(count, "the number of workers");
        return new ServerOptions(count, maxBatch, maxDelay, queueCapacity, executor, photos);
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
        requirePositive(largestBatch, "the largest batch");
        return new ServerOptions(workers, largestBatch, longestWait, queueCapacity, executor, photos);
    }

    /** Chooses how many requests may wait. Each holds a copy of its inputs. */
    public ServerOptions withQueueCapacity(int requests) {
        requirePositive(requests, "the queue's capacity");
        return new ServerOptions(workers, maxBatch, maxDelay, requests, executor, photos);
    }

    /** Lets the server classify or detect, as a {@link Classifier} or a {@link Detector} with these arguments does. */
    public ServerOptions withPhotos(Preprocessing preprocessing, List<String> labels) {
        return withPhotos(preprocessing, labels, null);
    }

    /** Reads the scores or the detections from the blob with this name. */
    public ServerOptions withPhotos(Preprocessing preprocessing, List<String> labels, String output) {
        Photos newPhotos = new Photos(preprocessing.steps, labels, output);
        return new ServerOptions(workers, maxBatch, maxDelay, queueCapacity, executor, newPhotos);
    }

    /**
     * Chooses where futures are completed, and so where their dependent stages run: by default in the common
     * {@link ForkJoinPool}. The executor is called by a worker, so it should not block.
     */
    public ServerOptions withExecutor(Executor newExecutor) {
        Objects.requireNonNull(newExecutor, "executor");
        return new ServerOptions(workers, maxBatch, maxDelay, queueCapacity, newExecutor, photos);
    }

    private static void requirePositive(int value, String what) {
        if (value < 1) {
            throw new IllegalArgumentException(what + " is " + value + ", but must be at least 1");
        }
    }
}
