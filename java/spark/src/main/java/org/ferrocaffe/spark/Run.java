package org.ferrocaffe.spark;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.TreeMap;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.storage.StorageLevel;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.internal.ClusterOps;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.Services;

/**
 * The driver's side of one {@code fit}. It holds the state, and runs one Spark job for each round: the local steps
 * between two averages, or with {@code allreduce} all steps until the next validation or snapshot.
 */
final class Run implements AutoCloseable {
    private static final int ID_LENGTH = 13;
    /** The most partial sums that one task of the tree adds up. */
    private static final int FAN_IN = 8;

    private final CaffeEstimator params;
    private final Recipe recipe;
    private final SparkSession spark;
    private final JavaSparkContext context;
    private final Slots slots;
    private final String key = UUID.randomUUID().toString();
    private final Map<Integer, String> homes = new ConcurrentHashMap<>();
    private final List<JavaRDD<byte[]>> stored = new ArrayList<>();
    private final History history = new History();
    /** All that decides the course of training. */
    private final StringBuilder identity = new StringBuilder();
    private final long startNanos = System.nanoTime();
    private Snapshots snapshots;
    private Replica replica;
    private Worker worker;
    private int workers;
    private int iteration;
    private State state;
    private JavaRDD<Shard> trainingShards;
    private JavaRDD<Shard> validationShards;
    private long validationRows;

    Run(CaffeEstimator params, Recipe recipe, SparkSession spark) {
        this.params = params;
        this.recipe = recipe;
        this.spark = spark;
        context = JavaSparkContext.fromSparkContext(spark.sparkContext());
        slots = new Slots(spark.sparkContext(), params.getSlotTimeout());
        spark.sparkContext().addSparkListener(slots.heartbeats);
    }

    void train(Dataset<Row> training, Dataset<Row> validation) {
        int last = recipe.number("max_iter");
        int testInterval = validation == null ? 0 : recipe.number("test_interval");
        int snapshotInterval = recipe.number("snapshot");
        if (last < 1) {
            throw new DefinitionException(params.getSolver() + " has no positive max_iter; add one or call setMaxIter");
        }
        prepareSolver(snapshotInterval > 0, last);
        reportMemory();
        dealRows(training, validation);
        begin(last);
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
                replica.load(state, iteration, 0);
                snapshots.write(replica.solver);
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

    private void prepareSolver(boolean needsPrefix, int last) {
        String prefix =
            params.getSnapshotPrefix().isEmpty() ? recipe.text("snapshot_prefix") : params.getSnapshotPrefix();
        if (needsPrefix && prefix.isEmpty()) {
            throw new DefinitionException(params.getSolver() + " asks for snapshots but has no snapshot_prefix; add "
                + "one, or call setSnapshotPrefix");
        }
        snapshots = new Snapshots(recipe.files, prefix);
        replica = new Replica(recipe.driverSolver(snapshots.localPrefix()), NativeOptions.CPU);
        // This checks the learning-rate policy.
        ClusterOps.get().seek(replica.solver, 0, 0);
        identity.append(recipe.identity());
        for (String path : (params.getWeights().isEmpty() ? recipe.text("weights") : params.getWeights()).split(",")) {
            if (!path.trim().isEmpty()) {
                byte[] caffemodel = recipe.files.read(path.trim());
                Services.get().loadWeightsFrom(replica.solver.net(), caffemodel, path.trim());
                identity.append(UUID.nameUUIDFromBytes(caffemodel));
            }
        }
        if (Snapshots.isState(params.getResumeFrom())) {
            snapshots.restore(replica.solver, params.getResumeFrom());
            if (replica.solver.iteration() > last) {
                throw new IllegalArgumentException(params.getResumeFrom() + " is of iteration "
                    + replica.solver.iteration() + ", but training ends at " + last + "; raise maxIter");
            }
        }
    }

    private void reportMemory() {
        long stateBytes = replica.length() * Float.BYTES;
        NativeMemory.report(context.sc(), "Training", "executor",
            NativeMemory.tasksPerExecutor(context.sc()) * NativeMemory.ofTraining(recipe, stateBytes));
        // A snapshot is put together in memory.
        NativeMemory.report(context.sc(), "Training", "driver", 2 * stateBytes);
    }

    /** Finds the run's own snapshot, if it has one, and publishes the first state. */
    private void begin(int last) {
        String id = UUID.nameUUIDFromBytes(identity.toString().getBytes(StandardCharsets.UTF_8)).toString();
        String planned = snapshots.localPrefix();
        snapshots.begin(id.substring(0, ID_LENGTH), params.getResumeFrom(), last, replica.solver);
        iteration = replica.solver.iteration();
        state = new State(context, replica.length());
        replica.save(state);
        if (!planned.equals(snapshots.localPrefix())) {
            replica.close();
            replica = new Replica(recipe.driverSolver(snapshots.localPrefix()), NativeOptions.CPU);
        }
    }

    private void dealRows(Dataset<Row> training, Dataset<Row> validation) {
        Shards.Census census = store(training, recipe.trainingFeed, "training");
        long rows = census.rows;
        identity.append(" ").append(rows).append(" ").append(census.hash);
        workers = (int) Math.min(rows, params.isSet(params.numWorkers()) ? params.getNumWorkers()
            : Math.max(1, slots.count()));
        trainingShards = slots.guard(0, () -> Shards.deal(stored.get(0), rows, workers, key + " training", homes));
        if (validation != null) {
            validationRows = store(validation, recipe.validationFeed, "validation").rows;
            validationShards =
                slots.guard(0, () -> Shards.deal(stored.get(1), validationRows, workers, key + " validation", homes));
        }
        long seed = Long.parseLong(recipe.text("random_seed"));
        worker = new Worker(params, recipe, key, workers, seed < 0 ? new SplittableRandom().nextLong() : seed);
        History.LOG.info("Training on {} rows with {} workers, in {} mode", rows, workers, params.getMode());
    }

    private Shards.Census store(Dataset<Row> rows, Feed feed, String purpose) {
        JavaRDD<byte[]> records = Shards.records(rows, feed);
        stored.add(records);
        Shards.Census census = slots.guard(0, () -> Shards.Census.of(records));
        if (census.rows == 0) {
            throw new IllegalArgumentException("there is no valid row for " + purpose);
        }
        return census;
    }

    private void runRound(int end, boolean together, int display) {
        State before = state;
        int start = iteration;
        double startSeconds = seconds();
        if (together) {
            slots.await(workers);
        }
        Sums sums = slots.guard(together ? workers : 1, () -> attemptRound(before, start, end, together));
        state = sums.states.get(0);
        before.close();
        iteration = end;
        double pace = (seconds() - startSeconds) / (end - start);
        for (int done = start + 1; done <= end; done++) {
            history.addStep(sums.losses[done - 1 - start], sums.learningRates[done - 1 - start]);
            if (done < end && isDue(done, display)) {
                history.addRow(done, startSeconds + pace * (done - start), null);
            }
        }
    }

    /** The report's one state is the workers' mean. It is null if an executor was lost with its result. */
    private Sums attemptRound(State before, int start, int end, boolean together) {
        Worker task = worker;
        State results = before.blank(context);
        // Dynamic allocation spares an idle executor only if it has cached something, and that one holds a result.
        JavaRDD<Sums> reports = (together ? AllReduce.asBarrier(trainingShards) : trainingShards)
            .map(shard -> task.train(shard, before, results, start, end, together))
            .persist(together ? StorageLevel.NONE() : StorageLevel.MEMORY_ONLY_SER());
        try {
            // Spark repeats a failed barrier stage only if it is not the job's last.
            Sums sums = addUp(reports, together);
            State mean = before.blank(context);
            if (!mean.average(context, new ArrayList<>(sums.states.values()), workers)) {
                mean.close();
                return null;
            }
            sums.states.clear();
            sums.states.put(0, mean);
            return sums;
        } finally {
            if (!context.sc().isStopped()) {
                reports.unpersist(false);
                results.close();
            }
        }
    }

    private Sums addUp(JavaRDD<Sums> reports, boolean onExecutor) {
        int depth = Math.max(2, (int) Math.ceil(Math.log(workers) / Math.log(FAN_IN)));
        Sums sums = reports.treeAggregate(new Sums(), Sums::add, Sums::add, depth, onExecutor);
        homes.putAll(sums.homes);
        return sums;
    }

    private TreeMap<String, Double> validate() {
        Worker task = worker;
        State current = state;
        JavaRDD<Sums> reports = validationShards.map(shard -> task.validate(shard, current));
        TreeMap<String, Double> scores = slots.guard(1, () -> addUp(reports, false)).scores;
        scores.replaceAll((name, sum) -> sum / validationRows);
        return scores;
    }

    byte[] weights() {
        replica.load(state, iteration, 0);
        return replica.solver.net().toProto(false);
    }

    History history() {
        return history;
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
        spark.sparkContext().removeSparkListener(slots.heartbeats);
        stored.forEach(records -> records.unpersist(false));
        if (state != null) {
            state.close();
            // Nobody waits for this job, and an executor that it misses frees its memory after some idle minutes.
            String own = key;
            int tasks = Math.max(workers, slots.count());
            context.parallelize(Collections.nCopies(tasks, 0), tasks).foreachAsync(unused -> Residents.evict(own));
        }
    }
}
