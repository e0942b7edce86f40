package org.ferrocaffe.peer;

import org.bytedeco.caffe.FloatSolver;

/** The one class that the legacy presets cannot compile: their callbacks cannot be extended. */
final class SolverCallback extends FloatSolver.Callback {
    private final Runnable start;
    private final Runnable gradientsReady;

    SolverCallback(Runnable start, Runnable gradientsReady) {
        this.start = start;
        this.gradientsReady = gradientsReady;
    }

    @Override
    protected void on_start() {
        start.run();
    }

    @Override
    protected void on_gradients_ready() {
        gradientsReady.run();
    }
}
