package org.ferrocaffe.internal;

import java.util.List;

/** The engine's solver. Its nets close with it. */
public final class NativeSolver extends Handle {
    /** The training net, then the test nets. */
    private final List<NativeNet> nets;

    private NativeSolver(long id) {
        super(id, null);
        nets = adopt(fetchNets(), netId -> new NativeNet(netId, this));
    }

    public static NativeSolver create(byte[] definition, NativeOptions options) {
        return create(definition, options, 0, 1);
    }

    /** In training, its data layers read one in every {@code ranks} samples, from number {@code rank} on. */
    public static NativeSolver create(byte[] definition, NativeOptions options, int rank, int ranks) {
        Engine engine = Engine.get();
        Reclaimer.relievePressure();
        return new NativeSolver(engine.newSolver(definition, options, rank, ranks));
    }

    public NativeNet net() {
        checkOpen();
        return nets.get(0);
    }

    public List<NativeNet> testNets() {
        checkOpen();
        return nets.subList(1, nets.size());
    }

    public native float step(int iterations);

    public native void applyUpdate();

    public native int iteration();

    public native void solve();

    public native float stepWith(int iterations, SolverObserver observer);

    public native void solveWith(SolverObserver observer);

    /** Runs one test net, and gives the result to the observer unless that stopped it. */
    public native void testWith(int index, SolverObserver observer);

    public native void snapshot();

    public native void restore(String path);

    private native long[] fetchNets();
}
