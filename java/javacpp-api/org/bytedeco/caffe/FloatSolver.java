package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.javacpp.internal.Elements;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Trains a net where the calling thread's mode says; {@code solver_mode} is for the caller to apply. */
public class FloatSolver extends Proxy {
    public FloatSolver(Pointer p) {
        super(p, NativeSolver.class);
    }

    /** The subclass decides the algorithm, whatever the message says. */
    FloatSolver(SolverParameter param, String type) {
        super(NativeSolver.create(withType(param, type), Engine.FOLLOW_THREAD, null));
    }

    private static byte[] withType(SolverParameter param, String type) {
        SolverParameter copy = new SolverParameter(param);
        copy.clear_solver_type();
        copy.set_type(type);
        return Fields.of(copy).toBytes();
    }

    static SolverParameter readParameters(String file) {
        return new SolverParameter(Fields.parse(Engine.SOLVER, Engine.get().readText(Engine.SOLVER, file)).proxy());
    }

    private NativeSolver solver() {
        return targetOf(this, NativeSolver.class);
    }

    public FloatNet net() {
        return new FloatNet(proxyTo(solver().net()));
    }

    public FloatNetSharedVector test_nets() {
        return new FloatNetSharedVector(Elements.vector("FloatNetSharedVector", solver().testNets()));
    }

    public int iter() {
        return solver().iteration();
    }

    /** For each iteration: clears the gradients, runs the passes, applies the update and counts it. */
    public void Step(int iters) {
        solver().step(iters);
    }

    public void Solve() {
        solver().solve();
    }

    public void Solve(String resumeFile) {
        if (resumeFile != null) {
            Restore(resumeFile);
        }
        Solve();
    }

    public void Snapshot() {
        solver().snapshot();
    }

    public void Restore(String resumeFile) {
        solver().restore(resumeFile);
    }

    /** Updates the weights from their gradients. It neither clears those nor advances {@code iter()}. */
    protected void ApplyUpdate() {
        solver().applyUpdate();
    }
}
