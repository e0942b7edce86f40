package org.ferrocaffe;

import java.util.List;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicReference;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.Resource;
import org.ferrocaffe.internal.SolverObserver;

/** A solver's listeners, and the requests that its next run must answer. */
final class Training {
    final List<TrainingListener> listeners = new CopyOnWriteArrayList<>();
    final AtomicBoolean cancelRequested = new AtomicBoolean();
    final AtomicBoolean snapshotRequested = new AtomicBoolean();
    private final AtomicReference<Resource> report = new AtomicReference<>();

    /** Ends the report that there was. */
    void setReport(Resource next) {
        Resource previous = report.getAndSet(next);
        if (previous != null) {
            previous.close();
        }
    }

    /** Whether one iteration can do without calls back into Java. */
    boolean isUnwatched() {
        return listeners.isEmpty() && report.get() == null && !cancelRequested.get() && !snapshotRequested.get()
            && !Thread.currentThread().isInterrupted();
    }

    /** One call of step, solve or test. */
    final class Run implements SolverObserver {
        boolean cancelled;

        private final NativeSolver solver;
        private TestResult latestTest;
        private int done;

        /** The solver is null if it is the library's own, which starts at 0 and takes no requests. */
        Run(NativeSolver solver) {
            this.solver = solver;
        }

        /** Takes a cancellation that is waiting. */
        boolean isCancelled() {
            cancelled |= cancelRequested.getAndSet(false) || Thread.currentThread().isInterrupted();
            return cancelled;
        }

        TestResult testResult() {
            if (latestTest == null) {
                throw new CancellationException("the test was cancelled");
            }
            return latestTest;
        }

        @Override
        public Resource report() {
            return report.get();
        }

        @Override
        public void onStart() {
            for (TrainingListener listener : listeners) {
                listener.beforeIteration(solver == null ? done : solver.iteration());
            }
        }

        @Override
        public void onIteration(int iteration, float loss, float smoothedLoss, float learningRate) {
            done = iteration;
            Progress progress = new Progress(iteration, loss, smoothedLoss, learningRate);
            listeners.forEach(listener -> listener.afterIteration(progress));
        }

        @Override
        public void onTest(int iteration, int net, float loss, String[] names, int[] counts, float[] values) {
            latestTest = new TestResult(iteration, net, loss, names, counts, values);
            listeners.forEach(listener -> listener.afterTest(latestTest));
        }

        @Override
        public int requestedAction() {
            boolean snapshot = snapshotRequested.getAndSet(false);
            if (!isCancelled()) {
                return snapshot ? SNAPSHOT : CONTINUE;
            }
            // The engine takes one action at a time.
            if (snapshot) {
                solver.snapshot();
            }
            return STOP;
        }
    }
}
