package org.ferrocaffe;

import java.time.Duration;
import java.util.Arrays;
import org.ferrocaffe.internal.LoadFailure;
import org.ferrocaffe.internal.ProbeLauncher;
import org.ferrocaffe.internal.Services;

/**
 * Checks this host as {@code ferrocaffe doctor} does. Immutable: each {@code with} method returns a changed copy.
 *
 * <p>The GPU is tried in a child process, so a driver that crashes or hangs cannot harm this JVM.
 */
public final class Doctor {
    private static final Doctor DEFAULTS = new Doctor(false, false, 1, Duration.ofMinutes(1));

    private final boolean gpuRequired;
    private final boolean full;
    private final long seed;
    private final Duration timeout;

    private Doctor(boolean gpuRequired, boolean full, long seed, Duration timeout) {
        this.gpuRequired = gpuRequired;
        this.full = full;
        this.seed = seed;
        this.timeout = timeout;
    }

    /** Returns the quick check at seed 1, for which a host with no GPU is healthy. */
    public static Doctor defaults() {
        return DEFAULTS;
    }

    /** Chooses whether a missing GPU is a problem. */
    public Doctor withGpuRequired(boolean required) {
        return new Doctor(required, full, seed, timeout);
    }

    /** Chooses whether to test larger sizes, more memory, and every way to run a convolution. */
    public Doctor withFullTest(boolean fullTest) {
        return new Doctor(gpuRequired, fullTest, seed, timeout);
    }

    /** Chooses the seed of the test data. */
    public Doctor withSeed(long newSeed) {
        return new Doctor(gpuRequired, full, newSeed, timeout);
    }

    /** Chooses how long one step may take before it counts as hung. The default is a minute. */
    public Doctor withTimeout(Duration newTimeout) {
        if (newTimeout.toMillis() <= 0) {
            throw new IllegalArgumentException("the timeout must be at least a millisecond, not " + newTimeout);
        }
        return new Doctor(gpuRequired, full, seed, newTimeout);
    }

    /** Examines the host. Whatever is wrong with it is in the result, even a native library that cannot be loaded. */
    public Diagnosis run() {
        try {
            Services services = Services.get();
            try (ProbeLauncher probe = new ProbeLauncher()) {
                String[] parts =
                    services.examine(probe.command(), probe.origin(), gpuRequired, full, seed, timeout.toMillis());
                return new Diagnosis(parts[0], parts[1], Arrays.asList(parts).subList(2, parts.length));
            }
        } catch (NativeLibraryException e) {
            LoadFailure failure = new LoadFailure(e);
            return new Diagnosis(failure.toString(), failure.toJson(), Arrays.asList(failure.problem()));
        }
    }
}
