package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.javacpp.internal.Elements;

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

    FloatSGDSolver(SolverParameter param, String type) {
        super(param, type);
    }

    /** One blob for each learnable parameter, and for AdaDelta and Adam then a second for each. */
    public FloatBlobSharedVector history() {
        return new FloatBlobSharedVector(Elements.vector("FloatBlobSharedVector", training().history()));
    }
}
