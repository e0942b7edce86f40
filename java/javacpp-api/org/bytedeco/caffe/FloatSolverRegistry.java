package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.SolverOps;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Makes the solver that a message names. */
public class FloatSolverRegistry extends Proxy {
    public FloatSolverRegistry(Pointer p) {
        super(p, SolverOps.class);
    }

    /** As in Caffe only {@code type} counts, and programs have come to rely on the SGD that they get without it. */
    public static FloatSolver CreateSolver(SolverParameter param) {
        String type = param.type().getString();
        if (param.has_solver_type()) {
            Engine.LOG.warning("The solver is of type " + type + ": as in Caffe, CreateSolver ignores the old "
                + "solver_type. ReadSolverParamsFromTextFileOrDie and UpgradeSolverAsNeeded turn it into a type.");
        }
        return new FloatSolver(param, type);
    }

    public static StringVector SolverTypeList() {
        return new StringVector(SolverOps.get().types());
    }
}
