package org.ferrocaffe;

import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.stream.Collectors;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.Evaluations;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.Services;

/**
 * The trainer: trains a net as a Caffe solver definition says.
 *
 * <p>Paths inside the definition are relative to the working directory, as in Caffe. The options choose the device;
 * {@code solver_mode} is ignored. {@link #close()} frees the solver and its nets, and so does garbage collection.
 *
 * <p>Runs from several threads take turns. {@link #cancel()}, {@link #requestSnapshot()} and {@link #iteration()}
 * never wait, so another thread can use them during a run.
 */
public final class Solver implements AutoCloseable {
    private final NativeSolver solver;
    private final Training training = new Training();

    private Solver(byte[] definition, Options options) {
        solver = NativeSolver.create(definition, options.toNative());
    }

    /** Builds the solver that a prototxt file defines. */
    public static Solver load(Path prototxt, Options options) {
        return new Solver(Engine.get().readSolver(Sources.localName(prototxt)), options);
    }

    /** Builds the solver that the text of a prototxt defines. */
    public static Solver parse(String prototxt, Options options) {
        return new Solver(Engine.get().parseText(Engine.SOLVER, prototxt.getBytes(StandardCharsets.UTF_8)), options);
    }

    /** Returns the net in training. */
    public Net net() {
        return new Net(solver.net(), false);
    }

    /** Returns the test nets. They share the weights of the net in training. */
    public List<Net> testNets() {
        return Collections.unmodifiableList(
            solver.testNets().stream().map(net -> new Net(net, false)).collect(Collectors.toList()));
    }

    /** Adds a listener. Listeners are called in the order in which they were added. */
    public void addListener(TrainingListener listener) {
        training.listeners.add(Objects.requireNonNull(listener, "listener"));
    }

    /** Removes a listener, if it is there. */
    public void removeListener(TrainingListener listener) {
        training.listeners.remove(listener);
    }

    /**
     * Keeps a page of curves up to date from now on, as {@code ferrocaffe train -report} does. After {@link #restore}
     * it continues the page that is there. Its last state is written when {@link #solve()} ends, a run fails, or the
     * solver closes.
     */
    public void writeReport(Path page) {
        String name = Sources.localName(page);
        training.setReport(null);
        training.setReport(Evaluations.get().startReport(solver, name));
    }

    /**
     * Runs this many iterations (clear gradients, forward, backward, update), with the tests and snapshots that fall
     * due. A cancellation ends the run early.
     *
     * @return the loss of the last iteration, or 0 if there was none
     */
    public float step(int iterations) {
        if (iterations == 1 && training.isUnwatched()) {
            return solver.step(1);
        }
        Training.Run run = training.new Run(solver);
        return solver.stepWith(run.isCancelled() ? Math.min(iterations, 0) : iterations, run);
    }

    /**
     * Trains until {@code max_iter}. It ends with a snapshot, even if cancelled, unless the definition says
     * {@code snapshot_after_train: false}.
     *
     * @return false if it was cancelled
     */
    public boolean solve() {
        Training.Run run = training.new Run(solver);
        if (!run.isCancelled()) {
            solver.solveWith(run);
        }
        return !run.cancelled;
    }

    /**
     * Runs one of the {@link #testNets()} {@code test_iter} times. The listeners hear of it too.
     *
     * @throws java.util.concurrent.CancellationException if it was cancelled
     */
    public TestResult test(int index) {
        Training.Run run = training.new Run(solver);
        solver.testWith(index, run);
        return run.testResult();
    }

    /**
     * Ends the run in progress after its present iteration, or else the next run before it starts. Later runs go on
     * from there. Interrupting the thread of a run does the same, and leaves that thread interrupted.
     */
    public void cancel() {
        training.cancelRequested.set(true);
    }

    /** Makes the run in progress, or else the next, write a snapshot after its present iteration. */
    public void requestSnapshot() {
        training.snapshotRequested.set(true);
    }

    /** Returns the number of iterations done. */
    public int iteration() {
        return solver.iteration();
    }

    /**
     * Writes {@code <snapshot_prefix>_iter_<n>.caffemodel} and {@code .solverstate}, each atomically.
     *
     * @return the solverstate file, for {@link #restore(Path)}
     */
    public Path snapshot() {
        return Paths.get(Services.get().snapshot(solver));
    }

    /** Resumes from a solverstate file. */
    public void restore(Path solverstate) {
        solver.restore(Sources.localName(solverstate));
    }

    /** Frees the solver and its nets once the calls in progress end. It does nothing the second time. */
    @Override
    public void close() {
        training.setReport(null);
        solver.close();
    }
}
