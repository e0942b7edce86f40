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

    /** Makes an array of timers. */
    @SuppressWarnings("this-escape")
    public Timer(long size) {
        this();
        becomeArray(size, Stopwatch::new);
    }

    @Override
    @SuppressWarnings("unchecked")
    public Timer position(long index) {
        seek(index);
        return this;
    }

    @Override
    @SuppressWarnings("unchecked")
    public Timer getPointer(long i) {
        Timer moved = new Timer((Pointer) this);
        moved.moveOrigin(i);
        return moved;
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

    public boolean initted() {
        return !isNull();
    }

    public boolean has_run_at_least_once() {
        return watch().hasRun();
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
