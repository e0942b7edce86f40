package org.ferrocaffe.internal;

import java.util.List;

/** A solver's settings and history. */
public final class SolverOps {
    private static final SolverOps INSTANCE = new SolverOps();

    private SolverOps() {}

    public static SolverOps get() {
        Engine.get();
        return INSTANCE;
    }

    public native String[] types();

    public native String algorithm(NativeSolver solver);

    public native byte[] param(NativeSolver solver);

    public native void setParam(NativeSolver solver, byte[] param);

    /** Throws if a snapshot could not be written. */
    public native void checkSnapshotPath(NativeSolver solver);

    /** The forward passes that a net makes in the next iterations. Net 0 is the training net; test nets follow. */
    public native long passesOf(NativeSolver solver, int net, int iterations);

    /** New handles, which close with the solver. */
    public List<NativeBlob> history(NativeSolver solver) {
        return solver.adopt(fetchHistory(solver), id -> new NativeBlob(id, solver));
    }

    private native long[] fetchHistory(NativeSolver solver);
}
