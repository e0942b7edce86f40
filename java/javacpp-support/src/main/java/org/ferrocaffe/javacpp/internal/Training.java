package org.ferrocaffe.javacpp.internal;

import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.IntSupplier;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.SolverObserver;
import org.ferrocaffe.internal.SolverOps;

/** What all proxies of one solver share: its live settings, its callbacks, and a subclass's own update. */
public final class Training implements SolverObserver {
    private final NativeSolver solver;
    private final List<Runnable> onStart = new CopyOnWriteArrayList<>();
    private final List<Runnable> onGradients = new CopyOnWriteArrayList<>();
    private final List<Object> callbacks = new CopyOnWriteArrayList<>();
    private volatile Runnable ownUpdate;
    private volatile IntSupplier action;
    private Fields param;
    /** The settings as the engine last got them. */
    private byte[] sentParam;
    private List<NativeBlob> history;

    private Training(NativeSolver solver) {
        this.solver = solver;
    }

    public static Training of(NativeSolver solver) {
        return solver.attach(Training.class, () -> new Training(solver));
    }

    public List<Object> callbacks() {
        return callbacks;
    }

    public void setActionFunction(IntSupplier function) {
        action = function;
    }

    /** The observer's code for what the action function asks, or for going on if there is none. */
    @Override
    public int requestedAction() {
        IntSupplier function = action;
        return function == null ? CONTINUE : function.getAsInt();
    }

    public void addCallback(Object callback, Runnable start, Runnable gradientsReady) {
        callbacks.add(callback);
        onStart.add(start);
        onGradients.add(gradientsReady);
    }

    /** Takes over the callbacks and the action function of a solver that this one replaces. */
    public void inherit(Training old) {
        callbacks.addAll(old.callbacks);
        onStart.addAll(old.onStart);
        onGradients.addAll(old.onGradients);
        action = old.action;
    }

    public void replaceUpdate(Runnable update) {
        ownUpdate = update;
    }

    /** Changes to the result reach the engine before it next trains or writes a snapshot. */
    public synchronized Fields param() {
        if (param == null) {
            param = Fields.parse(Engine.SOLVER, SolverOps.get().param(solver));
            sentParam = param.toBytes();
        }
        return param;
    }

    public synchronized List<NativeBlob> history() {
        if (history == null) {
            history = SolverOps.get().history(solver);
        }
        return history;
    }

    private synchronized void sendParam() {
        byte[] current = param == null ? null : param.toBytes();
        if (!Arrays.equals(current, sentParam)) {
            SolverOps.get().setParam(solver, current);
            sentParam = current;
        }
    }

    /** Hands the engine the settings and the lent memory that so many iterations need. Returns the solver. */
    public NativeSolver prepare(int iterations) {
        sendParam();
        for (int i = 0; i <= solver.testNets().size(); i++) {
            NativeNet net = i == 0 ? solver.net() : solver.testNets().get(i - 1);
            if (net.attached(Loans.class) != null) {
                Loans.settle(net, SolverOps.get().passesOf(solver, i, iterations));
            }
        }
        return solver;
    }

    public void step(int iterations) {
        prepare(iterations);
        if (interceptsUpdate() || action != null) {
            solver.stepWith(iterations, this);
        } else {
            solver.step(iterations);
        }
        prepare(0);
    }

    public void solve() {
        prepare(Integer.MAX_VALUE).solveWith(this);
        prepare(0);
    }

    public void applyUpdate() {
        prepare(0).applyUpdate();
        Loans.settle(solver.net(), 0);
    }

    @Override
    public boolean interceptsUpdate() {
        return ownUpdate != null || !onGradients.isEmpty();
    }

    @Override
    public void onStart() {
        if (interceptsUpdate()) {
            onStart.forEach(Runnable::run);
            prepare(1);
        }
    }

    @Override
    public void onGradientsReady() {
        onGradients.forEach(Runnable::run);
        if (ownUpdate == null) {
            applyUpdate();
        } else {
            ownUpdate.run();
        }
    }
}
