package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.SolverOps;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Makes the solver that a message names. */
public class FloatSolverRegistry extends Proxy {
    public FloatSolverRegistry(Pointer p) {
        super(p, SolverOps.class);
    }

    public static FloatSolver CreateSolver(SolverParameter param) {
        return new FloatSolver(param);
    }

    public static StringVector SolverTypeList() {
        return new StringVector(SolverOps.get().types());
    }
}
