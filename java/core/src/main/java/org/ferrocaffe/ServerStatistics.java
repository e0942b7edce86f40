package org.ferrocaffe;

import java.nio.LongBuffer;

/**
 * What a {@link Server} had done at one moment. Every accepted request is queued, running, or has succeeded, failed or
 * been cancelled. Only {@link #queued()} and {@link #running()} ever fall.
 */
public final class ServerStatistics {
    private final long accepted;
    private final long rejected;
    private final long succeeded;
    private final long failed;
    private final long cancelled;
    private final long queued;
    private final long running;
    private final long passes;
    private final Latencies queueTime;
    private final Latencies latency;

    ServerStatistics(LongBuffer numbers) {
        accepted = numbers.get();
        rejected = numbers.get();
        succeeded = numbers.get();
        failed = numbers.get();
        cancelled = numbers.get();
        queued = numbers.get();
        running = numbers.get();
        passes = numbers.get();
        queueTime = new Latencies(numbers);
        latency = new Latencies(numbers);
    }

    /** Returns the number of requests that entered the queue. */
    public long accepted() {
        return accepted;
    }

    /** Returns the number of requests that were refused because the queue was full. */
    public long rejected() {
        return rejected;
    }

    /** Returns the number of requests that got a result. */
    public long succeeded() {
        return succeeded;
    }

    /** Returns the number of requests that failed in the net. */
    public long failed() {
        return failed;
    }

    /** Returns the number of requests that were withdrawn from the queue. */
    public long cancelled() {
        return cancelled;
    }

    /** Returns the number of requests that wait for a worker. */
    public long queued() {
        return queued;
    }

    /** Returns the number of requests that workers have. */
    public long running() {
        return running;
    }

    /** Returns the number of forward passes. With batching it is less than that of the requests. */
    public long passes() {
        return passes;
    }

    /** Returns the times from entering the queue until a worker took the request. */
    public Latencies queueTime() {
        return queueTime;
    }

    /** Returns the times from entering the queue until the net's result. */
    public Latencies latency() {
        return latency;
    }

    @Override
    public String toString() {
        return succeeded + " succeeded, " + failed + " failed, " + cancelled + " cancelled, " + rejected + " rejected, "
            + queued + " queued, " + running + " running; " + passes + " passes; latency: " + latency;
    }
}
