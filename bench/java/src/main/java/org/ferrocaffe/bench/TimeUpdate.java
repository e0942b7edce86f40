package org.ferrocaffe.bench;

import java.util.Locale;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatSGDSolver;

/** Times a solver's step on the first GPU, and the same in JavaCPP's separate calls. Prints one JSON line. */
public final class TimeUpdate {
    private static final int WARM_UP_CALLS = 6;
    private static final double SECONDS = 0.5;

    private TimeUpdate() {}

    /** {@code ApplyUpdate} is protected. */
    private static final class ByHand extends FloatSGDSolver {
        ByHand(String definition) {
            super(definition);
        }

        void update() {
            ApplyUpdate();
        }
    }

    public static void main(String[] args) {
        if (args.length != 1) {
            System.err.println("usage: TimeUpdate SOLVER.prototxt");
            System.exit(2);
        }
        Caffe.set_mode(Caffe.GPU);
        try (ByHand solver = new ByHand(args[0])) {
            FloatNet net = solver.net();
            TimeNet.fillInputs(net);
            double step = warmMs(() -> solver.Step(1));
            double applyUpdate = warmMs(() -> iterate(net, solver::update));
            double update = warmMs(() -> iterate(net, net::Update));
            System.out.println(String.format(Locale.ROOT,
                "{\"ms\": %.2f, \"apply_update_ms\": %.2f, \"update_ms\": %.2f}", step, applyUpdate, update));
        }
    }

    private static void iterate(FloatNet net, Runnable update) {
        net.ClearParamDiffs();
        net.ForwardBackward();
        update.run();
    }

    private static double warmMs(Runnable iteration) {
        Timing.medianMs(iteration, WARM_UP_CALLS, 0);
        return Timing.medianMs(iteration, WARM_UP_CALLS, SECONDS);
    }
}
