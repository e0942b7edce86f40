package org.ferrocaffe;

import java.nio.LongBuffer;
import java.time.Duration;
import java.util.Collections;
import java.util.SortedMap;
import java.util.TreeMap;

/** How long requests have taken since a {@link Server} started. Quantiles are interpolated within the buckets. */
public final class Latencies {
    private final Duration total;
    private final Duration median;
    private final Duration percentile99;
    private final Duration max;
    private final long count;
    private final SortedMap<Duration, Long> buckets = new TreeMap<>();

    Latencies(LongBuffer numbers) {
        total = Duration.ofNanos(numbers.get());
        median = Duration.ofNanos(numbers.get());
        percentile99 = Duration.ofNanos(numbers.get());
        max = Duration.ofNanos(numbers.get());
        count = numbers.get();
        for (long remaining = numbers.get(); remaining > 0; remaining--) {
            buckets.put(Duration.ofNanos(numbers.get()), numbers.get());
        }
    }

    /** Returns the number of requests. */
    public long count() {
        return count;
    }

    /** Returns the sum of their times. */
    public Duration total() {
        return total;
    }

    /** Returns the time that half of them did not exceed, or zero if there were none. */
    public Duration median() {
        return median;
    }

    /** Returns the time that 99% of them did not exceed, or zero if there were none. */
    public Duration percentile99() {
        return percentile99;
    }

    /** Returns the longest time. */
    public Duration max() {
        return max;
    }

    /** Returns, for fixed bounds from 10 microseconds to 70 seconds, how many requests took at most so long. */
    public SortedMap<Duration, Long> buckets() {
        return Collections.unmodifiableSortedMap(buckets);
    }

    @Override
    public String toString() {
        return "median " + median + ", 99th percentile " + percentile99 + ", max " + max;
    }
}
