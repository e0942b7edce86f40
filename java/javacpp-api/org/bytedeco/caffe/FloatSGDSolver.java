package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;

/** Stochastic gradient descent with momentum. */
public class FloatSGDSolver extends FloatSolver {
    public FloatSGDSolver(Pointer p) {
        super(p);
    }

    public FloatSGDSolver(SolverParameter param) {
        super(param, "SGD");
    }

    public FloatSGDSolver(String paramFile) {
        this(readParameters(paramFile));
    }
}
