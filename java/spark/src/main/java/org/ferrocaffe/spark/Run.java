package org.ferrocaffe.spark;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.SplittableRandom;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.internal.ClusterOps;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.Services;

/**
 * The driver's side of one {@code fit}. It holds the state, and runs one Spark job for each round: the local steps
 * between two averages, or with {@code allreduce} all steps until the next validation or snapshot.
 */
final class Run implements AutoCloseable {
    /** More than this is added up on an executor, since {@code spark.driver.maxResultSize} is 1 GiB by default. */
    private static final long DRIVER_BYTES = 256L << 20;
    /** The most partial sums that one task of the tree adds up. */
    private static final int FAN_IN = 8;

    private final CaffeEstimator params;
    private final Recipe recipe;
    private final SparkSession spark;
    private final JavaSparkContext context;
    private final HadoopFiles files;
    private final Slots slots;
    private final String key = UUID.randomUUID().toString();
    private final Map<Integer, String> homes = new ConcurrentHashMap<>();
    private final List<JavaRDD<byte[]>> stored = new ArrayList<>();
    private final History history = new History();
    private final long startNanos = System.nanoTime();
    private Snapshots snapshots;
    private Replica replica;
    private Worker worker;
    private int workers;
    private int iteration;
    private Broadcast<float[]> state;
    private JavaRDD<Shard> trainingShards;
    private JavaRDD<Shard> validationShards;
    private long validationRows;

    Run(CaffeEstimator params, Recipe recipe, SparkSession spark) {
        this.params = params;
        this.recipe = recipe;
        this.spark = spark;
        context = JavaSparkContext.fromSparkContext(spark.sparkContext());
        files = new HadoopFiles(context.hadoopConfiguration());
        slots = new Slots(spark.sparkContext(), params.getSlotTimeout());
    }

    void train(Dataset<Row> training, Dataset<Row> validation) {
        int last = recipe.number("max_iter");
        int testInterval = validation == null ? 0 : recipe.number("test_interval");
        int snapshotInterval = recipe.number("snapshot");
        if (last < 1) {
            throw new DefinitionException(params.getSolver() + " has no positive max_iter; add one or call setMaxIter");
        }
        prepareSolver(snapshotInterval > 0);
        dealRows(training, validation);
        state = context.broadcast(replica.state());
        if (iteration == 0 && testInterval > 0 && recipe.flag("test_initialization")) {
            history.addRow(0, seconds(), validate());
        }
        boolean together = "allreduce".equals(params.getMode());
        int syncInterval = together ? 0 : params.getSyncInterval();
        int display = recipe.number("display");
        while (iteration < last) {
            runRound((int) Math.min(Math.min(last, next(syncInterval)), Math.min(next(testInterval),
                next(snapshotInterval))), together && workers > 1, display);
            boolean isLast = iteration == last;
            if (isDue(iteration, snapshotInterval)
                || isLast && snapshots.areWritten() && recipe.flag("snapshot_after_train")) {
                replica.setState(state.value(), iteration, 0);
                History.LOG.info("Wrote the snapshot {}", snapshots.write(replica.solver));
            }
            boolean validates = validation != null && (isLast || isDue(iteration, testInterval));
            if (validates || isLast || display <= 0 || isDue(iteration, display)) {
                history.addRow(iteration, seconds(), validates ? validate() : null);
            }
        }
    }

    private static boolean isDue(int count, int interval) {
        return interval > 0 && count % interval == 0;
    }

    /** The next multiple of an interval, if that is positive. */
    private long next(int interval) {
        return interval > 0 ? (iteration / interval + 1L) * interval : Long.MAX_VALUE;
    }

    private double seconds() {
        return (System.nanoTime() - startNanos) / 1e9;
    }

    private void prepareSolver(boolean needsPrefix) {
        String prefix =
            params.getSnapshotPrefix().isEmpty() ? recipe.text("snapshot_prefix") : params.getSnapshotPrefix();
        if (needsPrefix && prefix.isEmpty()) {
            throw new DefinitionException(params.getSolver() + " asks for snapshots but has no snapshot_prefix; add "
                + "one, or call setSnapshotPrefix");
        }
        snapshots = new Snapshots(files, prefix);
        replica = new Replica(recipe.driverSolver(snapshots.localPrefix()), NativeOptions.CPU);
        // This checks the learning-rate policy.
        ClusterOps.get().seek(replica.solver, 0, 0);
        Optional<String> resumed = Optional.of(params.getResumeFrom()).filter(path -> !path.isEmpty())
            .flatMap(snapshots::find);
        if (resumed.isPresent()) {
            History.LOG.info("Resuming from {}", resumed.get());
            snapshots.restore(replica.solver, resumed.get());
            iteration = replica.solver.iteration();
            return;
        }
        if (!params.getResumeFrom().isEmpty()) {
            History.LOG.warn("{} has no snapshot yet, so training starts afresh", params.getResumeFrom());
        }
        for (String path : (params.getWeights().isEmpty() ? recipe.text("weights") : params.getWeights()).split(",")) {
            if (!path.trim().isEmpty()) {
                Services.get().loadWeightsFrom(replica.solver.net(), files.read(path.trim()), path.trim());
            }
        }
    }

    private void dealRows(Dataset<Row> training, Dataset<Row> validation) {
        long rows = store(training, recipe.trainingFeed, "training");
        workers = (int) Math.min(rows, params.isSet(params.numWorkers()) ? params.getNumWorkers()
            : Math.max(1, slots.count()));
        trainingShards = Shards.deal(stored.get(0), rows, workers, key + " training", homes);
        if (validation != null) {
            validationRows = store(validation, recipe.validationFeed, "validation");
            validationShards = Shards.deal(stored.get(1), validationRows, workers, key + " validation", homes);
        }
        long seed = Long.parseLong(recipe.text("random_seed"));
        worker = new Worker(params, recipe, key, workers, seed < 0 ? new SplittableRandom().nextLong() : seed);
        History.LOG.info("Training on {} rows with {} workers, in {} mode", rows, workers, params.getMode());
    }

    private long store(Dataset<Row> rows, Feed feed, String purpose) {
        JavaRDD<byte[]> records = Shards.records(rows, feed);
        stored.add(records);
        long count = records.count();
        if (count == 0) {
            throw new IllegalArgumentException("there is no valid row for " + purpose);
        }
        return count;
    }

    private void runRound(int end, boolean together, int display) {
        Worker task = worker;
        Broadcast<float[]> before = state;
        int start = iteration;
        double startSeconds = seconds();
        if (together) {
            slots.await(workers);
        }
        JavaRDD<Sums> reports = (together ? AllReduce.asBarrier(trainingShards) : trainingShards)
            .map(shard -> task.train(shard, before.value(), start, end, together));
        // Spark repeats a failed barrier stage only if it is not the job's last.
        boolean sumsOnExecutor = together || (long) Float.BYTES * before.value().length * workers > DRIVER_BYTES;
        Sums sums = slots.guard(together ? workers : 1, () -> addUp(reports, sumsOnExecutor));
        state = context.broadcast(sums.state);
        before.destroy();
        iteration = end;
        double pace = (seconds() - startSeconds) / (end - start);
        for (int done = start + 1; done <= end; done++) {
            history.addStep(sums.losses[done - 1 - start], sums.learningRates[done - 1 - start]);
            if (done < end && isDue(done, display)) {
                history.addRow(done, startSeconds + pace * (done - start), null);
            }
        }
    }

    private Sums addUp(JavaRDD<Sums> reports, boolean onExecutor) {
        int depth = Math.max(2, (int) Math.ceil(Math.log(workers) / Math.log(FAN_IN)));
        Sums sums = reports.treeAggregate(new Sums(), Sums::add, Sums::add, depth, onExecutor);
        homes.putAll(sums.homes);
        return sums;
    }

    private Map<String, Double> validate() {
        Worker task = worker;
        Broadcast<float[]> current = state;
        JavaRDD<Sums> reports = validationShards.map(shard -> task.validate(shard, current.value()));
        Map<String, Double> scores = slots.guard(1, () -> addUp(reports, false)).scores;
        scores.replaceAll((name, sum) -> sum / validationRows);
        return scores;
    }

    byte[] weights() {
        replica.setState(state.value(), iteration, 0);
        return replica.solver.net().toProto(false);
    }

    Dataset<Row> history() {
        return history.toDataFrame(spark);
    }

    @Override
    public void close() {
        if (replica != null) {
            replica.close();
        }
        if (snapshots != null) {
            snapshots.close();
        }
        if (spark.sparkContext().isStopped()) {
            return;
        }
        stored.forEach(records -> records.unpersist(false));
        if (state != null) {
            state.destroy();
            // Nobody waits for this job, and an executor that it misses frees its memory after some idle minutes.
            String own = key;
            int tasks = Math.max(workers, slots.count());
            context.parallelize(Collections.nCopies(tasks, 0), tasks).foreachAsync(unused -> Residents.evict(own));
        }
    }
}
