package org.ferrocaffe.bench;

import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Locale;
import java.util.Random;
import org.ferrocaffe.Device;
import org.ferrocaffe.Options;
import org.ferrocaffe.Solver;

/** Times a solver's iterations on the first GPU, and prints one JSON line. An Input layer gets one random batch. */
public final class TimeSolver {
    private static final int ROUNDS = 15;
    private static final int ITERATIONS = 500;

    private TimeSolver() {}

    public static void main(String[] args) {
        if (args.length != 1) {
            System.err.println("usage: TimeSolver SOLVER.prototxt");
            System.exit(2);
        }
        try (Solver solver = Solver.load(Paths.get(args[0]), Options.defaults().withDevice(Device.gpu(0)))) {
            Random random = new Random(1);
            float[] images = new float[solver.net().blob("data").size()];
            for (int i = 0; i < images.length; i++) {
                images[i] = random.nextFloat();
            }
            solver.net().blob("data").write(images);
            double[] times = new double[ROUNDS];
            for (int round = 0; round < ROUNDS; round++) {
                long start = System.nanoTime();
                solver.step(ITERATIONS);
                times[round] = (System.nanoTime() - start) / 1e6 / ITERATIONS;
            }
            Arrays.sort(times);
            System.out.println(String.format(Locale.ROOT, "{\"ms\": %.4f}", times[ROUNDS / 2]));
        }
    }
}
