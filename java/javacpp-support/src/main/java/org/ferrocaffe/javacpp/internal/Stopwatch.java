package org.ferrocaffe.javacpp.internal;

import org.ferrocaffe.internal.DeviceOps;

/** The target of a {@code Timer}. It starts and stops once the GPU's queued work is done. */
public final class Stopwatch {
    private boolean running;
    private boolean hasRun;
    private long start;
    private long elapsed;

    public synchronized void start() {
        if (!running) {
            DeviceOps.get().finish();
            running = true;
            hasRun = true;
            start = System.nanoTime();
        }
    }

    /** Returns the nanoseconds of the latest run. */
    public synchronized long stop() {
        if (running) {
            DeviceOps.get().finish();
            elapsed = System.nanoTime() - start;
            running = false;
        }
        return elapsed;
    }

    public synchronized boolean isRunning() {
        return running;
    }

    public synchronized boolean hasRun() {
        return hasRun;
    }
}
