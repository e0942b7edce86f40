package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.javacpp.internal.Proxy;
import org.ferrocaffe.javacpp.internal.Stopwatch;

/** Measures wall-clock time, with the GPU's queued work in GPU mode. Reading it stops it. */
public class Timer extends Proxy {
    public Timer(Pointer p) {
        super(p, Stopwatch.class);
    }

    public Timer() {
        this(proxyTo(new Stopwatch()));
    }

    private Stopwatch watch() {
        return targetOf(this, Stopwatch.class);
    }

    public void Start() {
        watch().start();
    }

    public void Stop() {
        watch().stop();
    }

    public boolean running() {
        return watch().isRunning();
    }

    public float MicroSeconds() {
        return watch().stop() / 1e3f;
    }

    public float MilliSeconds() {
        return watch().stop() / 1e6f;
    }

    public float Seconds() {
        return watch().stop() / 1e9f;
    }
}
