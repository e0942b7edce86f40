package org.ferrocaffe.bench;

import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Locale;
import java.util.Random;
import org.ferrocaffe.internal.ClusterOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.NetOps;
import org.ferrocaffe.internal.Resource;

/**
 * Times a solver's step on one GPU, alone and as the only rank of an NCCL group. The difference is what all-reduce
 * costs before any byte crosses a link: packing, unpacking, and an update that is no longer part of the pass.
 */
public final class TimeAllReduce {
    private static final int WARM_UP = 6;
    private static final int STEPS = 31;
    private static final int TIMEOUT_SECONDS = 60;

    private TimeAllReduce() {}

    public static void main(String[] nets) {
        if (nets.length == 0) {
            System.err.println("usage: TimeAllReduce NET.prototxt...");
            System.exit(2);
        }
        ClusterOps cluster = ClusterOps.get();
        for (String net : nets) {
            String text = "base_lr: 1e-6 momentum: 0.9 lr_policy: 'fixed' net: '" + net + "'";
            byte[] definition = Engine.get().parseText(Engine.SOLVER, text.getBytes(StandardCharsets.UTF_8));
            try (NativeSolver solver = NativeSolver.create(definition, new NativeOptions(0, 0, null));
                Resource barrier = cluster.barrier(1)) {
                fill(solver.net().blobs().get(solver.net().inputIndices()[0]));
                double alone = medianMs(solver);
                cluster.join(solver, cluster.newGroupId(), 0, 1, TIMEOUT_SECONDS, barrier);
                double grouped = medianMs(solver);
                cluster.leave(solver);
                long values = Arrays.stream(NetOps.get().learnableIndices(solver.net()))
                    .mapToLong(index -> solver.net().params().get(index).count()).sum();
                System.out.println(String.format(Locale.ROOT, "%s on %s: %.1f MB; a step takes %.3f ms alone, "
                    + "%.3f ms in a group", net, Engine.get().describe(0), values * Float.BYTES / 1e6, alone, grouped));
            }
        }
    }

    private static void fill(NativeBlob input) {
        Random random = new Random(1);
        float[] values = new float[input.count()];
        for (int index = 0; index < values.length; index++) {
            values[index] = (float) random.nextGaussian();
        }
        input.host(NativeBlob.Part.DATA, true).put(0, values, 0, values.length);
    }

    private static double medianMs(NativeSolver solver) {
        solver.step(WARM_UP);
        double[] times = new double[STEPS];
        for (int index = 0; index < STEPS; index++) {
            long start = System.nanoTime();
            solver.step(1);
            times[index] = (System.nanoTime() - start) / 1e6;
        }
        Arrays.sort(times);
        return times[STEPS / 2];
    }
}
