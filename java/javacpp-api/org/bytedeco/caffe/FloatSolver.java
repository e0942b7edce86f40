package org.bytedeco.caffe;

import java.util.Arrays;
import org.bytedeco.caffe.global.caffe;
import org.bytedeco.caffe.presets.caffe.ActionCallback;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.SolverOps;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Elements;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.Pointers;
import org.ferrocaffe.javacpp.internal.Proxy;
import org.ferrocaffe.javacpp.internal.Training;

/** Trains a net where the calling thread's mode says; {@code solver_mode} is for the caller to apply. */
public class FloatSolver extends Proxy {
    public FloatSolver(Pointer p) {
        super(p, NativeSolver.class);
    }

    /** The message decides the algorithm. */
    public FloatSolver(SolverParameter param) {
        this(create(Fields.of(param).toBytes()));
    }

    public FloatSolver(String paramFile) {
        this(readParameters(paramFile));
    }

    /** The subclass decides the algorithm, whatever the message says. */
    FloatSolver(SolverParameter param, String type) {
        this(create(withType(param, type)));
    }

    @SuppressWarnings("this-escape")
    FloatSolver(NativeSolver created) {
        super(created);
        offerUpdate();
    }

    /** Starts again with new nets, at iteration 0. The algorithm and the callbacks stay. */
    public void Init(SolverParameter param) {
        Training old = training();
        replace(() -> create(withType(param, SolverOps.get().algorithm(solver()))));
        training().inherit(old);
        offerUpdate();
    }

    private void offerUpdate() {
        if (overridesUpdate(getClass())) {
            training().replaceUpdate(this::ApplyUpdate);
        }
    }

    /** Only then does a step come back to Java; otherwise the update is fused with the passes. */
    private static boolean overridesUpdate(Class<?> type) {
        return type != FloatSolver.class && (overridesUpdate(type.getSuperclass())
            || Arrays.stream(type.getDeclaredMethods()).anyMatch(method -> "ApplyUpdate".equals(method.getName())));
    }

    static Pointer checkCast(Pointer p, String type) {
        String actual = p == null ? type : SolverOps.get().algorithm(targetOf(p, NativeSolver.class));
        if (!actual.equals(type)) {
            throw new ClassCastException("the solver is of type " + actual + ", not " + type);
        }
        return p;
    }

    static NativeSolver create(byte[] definition) {
        return NativeSolver.create(definition, NativeOptions.FOLLOW_THREAD, Caffe.solver_rank(), Caffe.solver_count());
    }

    private static byte[] withType(SolverParameter param, String type) {
        SolverParameter copy = new SolverParameter(param);
        copy.clear_solver_type();
        copy.set_type(type);
        return Fields.of(copy).toBytes();
    }

    static SolverParameter readParameters(String file) {
        byte[] wire = Engine.get().readText(Engine.SOLVER, Pointers.text(file));
        return new SolverParameter(Fields.parse(Engine.SOLVER, wire).proxy());
    }

    private NativeSolver solver() {
        return targetOf(this, NativeSolver.class);
    }

    Training training() {
        return Training.of(solver());
    }

    public BytePointer type() {
        return ByteView.of(SolverOps.get().algorithm(solver()));
    }

    /** Returns the settings in use. Changes to them count from the next iteration on; the nets stay as built. */
    public SolverParameter param() {
        return new SolverParameter(training().param().proxy());
    }

    public void add_callback(Callback callback) {
        training().addCallback(callback, callback::on_start, callback::on_gradients_ready);
    }

    public FloatCallbackVector callbacks() {
        return new FloatCallbackVector(Elements.vector("FloatCallbackVector", training().callbacks()));
    }

    /** It is asked after each iteration and before each test pass, on the solver's thread. Null removes it. */
    public void SetActionFunction(ActionCallback function) {
        training().setActionFunction(function == null ? null : () -> {
            int action = function.call();
            if (action < caffe.NONE || action > caffe.SNAPSHOT) {
                throw new IllegalArgumentException("an action is NONE, STOP or SNAPSHOT, not " + action);
            }
            return action == caffe.STOP ? Training.STOP : action == caffe.NONE ? Training.CONTINUE : Training.SNAPSHOT;
        });
    }

    public int GetRequestedAction() {
        int action = training().requestedAction();
        return action == Training.STOP ? caffe.STOP : action == Training.CONTINUE ? caffe.NONE : caffe.SNAPSHOT;
    }

    /** Throws if snapshots are due at intervals and could not be written. */
    public void CheckSnapshotWritePermissions() {
        if (param().snapshot() > 0) {
            SolverOps.get().checkSnapshotPath(training().prepare(0));
        }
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
        training().step(iters);
    }

    public void Solve() {
        training().solve();
    }

    public void Solve(String resumeFile) {
        if (resumeFile != null) {
            Restore(resumeFile);
        }
        Solve();
    }

    public void Snapshot() {
        training().prepare(0).snapshot();
    }

    public void Restore(String resumeFile) {
        training().prepare(0).restore(Pointers.text(resumeFile));
        training().prepare(0);
    }

    /** Updates the weights from their gradients. It neither clears those nor advances {@code iter()}. */
    protected void ApplyUpdate() {
        training().applyUpdate();
    }

    /** Called in every iteration, on the solver's thread. What it throws reaches the solver's caller. */
    public static class Callback extends Proxy {
        public Callback(Pointer p) {
            super(checkKind(p, Callback.class), Object.class);
        }

        public Callback() {
            super(proxyTo(new Object()), Object.class);
        }

        /** Makes an array of callbacks that do nothing. */
        @SuppressWarnings("this-escape")
        public Callback(long size) {
            this();
            becomeArray(size, Object::new);
        }

        @Override
        @SuppressWarnings("unchecked")
        public Callback position(long index) {
            seek(index);
            return this;
        }

        @Override
        @SuppressWarnings("unchecked")
        public Callback getPointer(long i) {
            Callback moved = new Callback((Pointer) this);
            moved.moveOrigin(i);
            return moved;
        }

        /** After the gradients are cleared, and before the passes. */
        protected void on_start() {}

        /** After the passes, and before the update. */
        protected void on_gradients_ready() {}
    }
}
