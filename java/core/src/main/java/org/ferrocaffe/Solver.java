package org.ferrocaffe;

import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeSolver;

/**
 * Trains a net as a Caffe solver definition says.
 *
 * <p>Paths inside the definition are relative to the working directory, as in Caffe. The options choose the device;
 * {@code solver_mode} is ignored. {@link #close()} frees the solver and its nets, and so does garbage collection.
 */
public final class Solver implements AutoCloseable {
    private final NativeSolver solver;

    private Solver(byte[] definition, Options options) {
        solver = NativeSolver.create(definition, options.deviceCode(), options.precisionName());
    }

    /** Builds the solver that a prototxt file defines. */
    public static Solver load(Path prototxt, Options options) {
        return new Solver(Engine.get().readSolver(prototxt.toString()), options);
    }

    /** Builds the solver that the text of a prototxt defines. */
    public static Solver parse(String prototxt, Options options) {
        return new Solver(Engine.get().parseText(Engine.SOLVER, prototxt.getBytes(StandardCharsets.UTF_8)), options);
    }

    /** Returns the net in training. */
    public Net net() {
        return new Net(solver.net(), false);
    }

    /** Runs this many iterations (clear gradients, forward, backward, update) and returns the latest loss. */
    public float step(int iterations) {
        return solver.step(iterations);
    }

    /** Returns the number of iterations done. */
    public int iteration() {
        return solver.iteration();
    }

    /** Writes {@code <snapshot_prefix>_iter_<n>.caffemodel} and {@code .solverstate}. */
    public void snapshot() {
        solver.snapshot();
    }

    /** Resumes from a solverstate file. */
    public void restore(Path solverstate) {
        solver.restore(solverstate.toString());
    }

    /** Frees the solver and its nets once the calls in progress end. It does nothing the second time. */
    @Override
    public void close() {
        solver.close();
    }
}
