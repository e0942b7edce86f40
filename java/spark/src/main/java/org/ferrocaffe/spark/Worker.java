package org.ferrocaffe.spark;

import java.io.Serializable;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.TaskKilledException;
import org.apache.spark.storage.BlockManagerId;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.SolverObserver;

/** The tasks of one training run. Each gets the whole state, so Spark may repeat or move any. */
final class Worker implements Serializable {
    private static final long serialVersionUID = 1;

    private final String key;
    private final int workers;
    private final long seed;
    private final byte[] solver;
    private final int passes;
    private final Feed trainingFeed;
    private final byte[] testNet;
    private final Feed validationFeed;
    private final boolean testsAnyBatch;
    private final Placement placement;
    private final boolean shuffles;
    private final int timeout;

    Worker(CaffeEstimator params, Recipe recipe, String key, int workers, long seed) {
        this.key = key;
        this.workers = workers;
        this.seed = seed;
        solver = recipe.workerSolver();
        passes = recipe.number("iter_size");
        trainingFeed = recipe.trainingFeed;
        testNet = recipe.testNet;
        validationFeed = recipe.validationFeed;
        testsAnyBatch = recipe.testsAnyBatch;
        placement = new Placement(params);
        shuffles = params.getShuffle();
        timeout = params.getTimeout();
    }

    private Replica replica() {
        return Pool.borrow(key + " solvers " + placement.key(), () -> new Replica(solver, placement.nativeOptions()),
            Replica::close);
    }

    private static Sums newReport() {
        BlockManagerId executor = SparkEnv.get().blockManager().blockManagerId();
        Sums report = new Sums();
        report.homes.put(TaskContext.getPartitionId(), "executor_" + executor.host() + "_" + executor.executorId());
        return report;
    }

    static void checkNotKilled() {
        if (TaskContext.get().isInterrupted()) {
            throw new TaskKilledException();
        }
    }

    /**
     * Runs the iterations from {@code start} to before {@code end}, alone or as one of a barrier stage. It leaves its
     * result beside {@code results}.
     */
    Sums train(Shard shard, State state, State results, int start, int end, boolean together) {
        int rank = TaskContext.getPartitionId();
        long ownSeed = Batches.derive(seed, rank);
        Replica replica = replica();
        Sums report = newReport();
        report.losses = new float[end - start];
        report.learningRates = new float[end - start];
        replica.load(state, start, Batches.derive(ownSeed, -1L - start));
        // A GPU leaves the task's cores free to make its batches.
        int threads = replica.solver.net().device() == Engine.CPU ? 1 : TaskContext.get().cpus();
        try (Batches batches = new Batches(shard, trainingFeed, shuffles, ownSeed, (long) start * passes,
            (long) end * passes, threads)) {
            Runnable steps = () -> replica.solver.stepWith(end - start, observer(replica, batches, report, start));
            if (together) {
                AllReduce.during(steps, replica.solver, workers, timeout);
            } else {
                steps.run();
            }
        }
        if (!together || rank == 0) {
            report.states.put(rank, results.named("task" + TaskContext.get().taskAttemptId()));
            replica.save(report.states.get(rank));
        }
        return report;
    }

    private SolverObserver observer(Replica replica, Batches batches, Sums report, int start) {
        return new SolverObserver() {
            @Override
            public void onStart() {
                onNextPass();
            }

            @Override
            public void onNextPass() {
                checkNotKilled();
                Replica.write(replica.solver.net(), trainingFeed, batches.next(), trainingFeed.shapes[0][0]);
            }

            @Override
            public void onIteration(int iteration, float loss, float smoothedLoss, float learningRate) {
                report.losses[iteration - 1 - start] = loss / workers;
                report.learningRates[iteration - 1 - start] = learningRate;
            }
        };
    }

    /** Sums the test net's outputs that are single numbers over every row of the shard. */
    Sums validate(Shard shard, State state) {
        int batchSize = validationFeed.shapes[0][0];
        float[][] batch = validationFeed.newBatch(batchSize);
        byte[] record = new byte[validationFeed.recordBytes];
        Replica replica = replica();
        Sums report = newReport();
        replica.load(state, 0, seed);
        NativeNet net = replica.testNet(testNet);
        for (long first = 0; first < shard.size; first += batchSize) {
            checkNotKilled();
            int rows = (int) Math.min(batchSize, shard.size - first);
            int size = testsAnyBatch ? rows : batchSize;
            for (int row = 0; row < size; row++) {
                shard.read((int) first + row % rows, record);
                validationFeed.unpack(record, batch, row, null);
            }
            Replica.write(net, validationFeed, batch, size);
            net.forward();
            addScores(net, rows, report);
        }
        return report;
    }

    private static void addScores(NativeNet net, int rows, Sums report) {
        for (int output : net.outputIndices()) {
            NativeBlob blob = net.blobs().get(output);
            if (blob.shape().length == 0) {
                double sum = (double) rows * blob.toArray(NativeBlob.Part.DATA)[0];
                report.scores.merge(net.blobNames().get(output), sum, Double::sum);
            }
        }
    }
}
