package org.ferrocaffe.spark;

import static org.ferrocaffe.spark.Cluster.assertClose;
import static org.ferrocaffe.spark.Cluster.assertFails;
import static org.ferrocaffe.spark.Cluster.assertFailsOnDriver;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.function.IntUnaryOperator;
import org.apache.spark.ml.Pipeline;
import org.apache.spark.ml.PipelineModel;
import org.apache.spark.ml.PipelineStage;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Solver;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** An estimator's weights, beside those of one solver in this JVM. */
@Timeout(600)
class TrainingTest {
    private static final int ROWS = 24;
    private static final int FEATURES = 6;
    private static final int HALF = 4;
    private static final String SGD = "base_lr: 0.1 momentum: 0.9 weight_decay: 0.01 lr_policy: 'multistep' gamma: 0.5 "
        + "stepvalue: [1, 3] random_seed: 1 ";
    private static final String NORMALISER = "layer { name: 'norm' type: 'BatchNorm' bottom: 'x' top: 'normal' } ";

    @TempDir
    Path folder;
    private final List<Row> rows = new ArrayList<>();
    private int hidden = 7;

    TrainingTest() {
        Random random = new Random(2);
        for (int id = 0; id < ROWS; id++) {
            float[] features = new float[FEATURES];
            for (int index = 0; index < FEATURES; index++) {
                features[index] = (float) random.nextGaussian() + (index == id % 3 ? 2 : 0);
            }
            rows.add(RowFactory.create(features, id % 3, id));
        }
    }

    /** The normaliser's output is unused, so its statistics differ between workers but change nothing else. */
    private String net(int batch) {
        return "layer { name: 'in' type: 'Input' top: ['x', 'label'] input_param { shape { dim: [" + batch + ", "
            + FEATURES + "] } shape { dim: " + batch + " } } } " + NORMALISER
            + "layer { name: 'quiet' type: 'Silence' bottom: 'normal' } "
            + "layer { name: 'hidden' type: 'InnerProduct' bottom: 'x' top: 'hidden' "
            + "inner_product_param { num_output: " + hidden + " weight_filler { type: 'xavier' } } } "
            + "layer { name: 'bend' type: 'TanH' bottom: 'hidden' top: 'hidden' } "
            + "layer { name: 'scores' type: 'InnerProduct' bottom: 'hidden' top: 'scores' "
            + "inner_product_param { num_output: 3 weight_filler { type: 'xavier' } } } "
            + "layer { name: 'accuracy' type: 'Accuracy' bottom: ['scores', 'label'] top: 'accuracy' "
            + "include { phase: TEST } } "
            + "layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: ['scores', 'label'] top: 'loss' }";
    }

    private CaffeEstimator estimator(String mode, String settings) {
        String net = Cluster.write(folder.resolve("net.prototxt"), net(HALF));
        return new CaffeEstimator().setMode(mode).setNumWorkers(2).setSyncInterval(1).setShuffle(false)
            .setDevice(Cluster.DEVICE).setInputCol("x", "features")
            .setSolver(Cluster.write(folder.resolve("solver.prototxt"), SGD + settings + " net: '" + net + "'"));
    }

    /** Of 0, 19, 0 and 5 rows. */
    private Dataset<Row> frame() {
        return Cluster.frame(rows, StructType.fromDDL("features array<float>, label int, id int"), 0, 19, 19);
    }

    private void feed(Net net, IntUnaryOperator rowAt) {
        float[] labels = new float[net.blob("label").size()];
        float[] features = new float[labels.length * FEATURES];
        for (int item = 0; item < labels.length; item++) {
            Row row = rows.get(rowAt.applyAsInt(item) % ROWS);
            System.arraycopy(row.<float[]>getAs(0), 0, features, item * FEATURES, FEATURES);
            labels[item] = row.getInt(1);
        }
        net.blob("x").write(features);
        net.blob("label").write(labels);
    }

    /** One worker with the whole batch. */
    private Net trainAlone(int batch, int iterations) {
        Solver solver = Solver.parse(SGD + "net_param { " + net(batch) + " }", Options.defaults());
        for (int iteration = 0; iteration < iterations; iteration++) {
            int first = iteration * batch;
            feed(solver.net(), item -> first + item);
            solver.step(1);
        }
        return solver.net();
    }

    private Net netOf(byte[] weights, int batch) {
        Net net = Net.parse(net(batch), Phase.TEST, Options.defaults());
        net.loadWeights(weights);
        return net;
    }

    private void assertSameWeights(Net expected, CaffeModel model, String... layers) {
        Net actual = netOf(model.weightsAsBytes(), 1);
        for (String layer : layers) {
            for (int index = 0; index < expected.parameters(layer).size(); index++) {
                assertClose(expected.parameters(layer).get(index).read(), actual.parameters(layer).get(index).read());
            }
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"average", "allreduce"})
    void twoWorkersWithHalfABatchEqualOneWithTheWhole(String mode) {
        CaffeModel model = estimator(mode, "max_iter: 5").fit(frame());
        assertSameWeights(trainAlone(2 * HALF, 5), model, "hidden", "scores");

        Net[] halves = new Net[2];
        Arrays.setAll(halves, rank -> Net.parse(net(HALF), Phase.TRAIN, Options.defaults()));
        for (int pass = 0; pass < 2 * 5; pass++) {
            int first = pass / 2 * 2 * HALF + pass % 2;
            feed(halves[pass % 2], item -> first + 2 * item);
            halves[pass % 2].forward();
        }
        for (int index = 0; index < 3; index++) {
            float[] mean = halves[0].parameters("norm").get(index).read();
            float[] other = halves[1].parameters("norm").get(index).read();
            for (int at = 0; at < mean.length; at++) {
                mean[at] = (mean[at] + other[at]) / 2;
            }
            halves[0].parameters("norm").get(index).write(mean);
        }
        assertSameWeights(halves[0], model, "norm");
    }

    /** So large that the executors do the averaging, of pieces that end within blobs. */
    @Test
    void aStateOfManyPiecesGivesTheSameWeights() {
        hidden = 250_007;
        CaffeModel model = estimator("average", "max_iter: 2").fit(frame());
        assertSameWeights(trainAlone(2 * HALF, 2), model, "hidden", "scores");
    }

    @Test
    void aLostResultFailsTheAverageAndNotTheJob() {
        try (State lost = new State(Cluster.CONTEXT, 5L * State.PIECE); State mean = lost.blank(Cluster.CONTEXT)) {
            assertFalse(mean.average(Cluster.CONTEXT, Arrays.asList(lost, lost), 2));
            assertFalse(mean.average(Cluster.CONTEXT, Arrays.asList(lost), 1));
        }
    }

    @Test
    void anExecutorKeepsASolverForEachSlotAndNotForEachWorker() {
        hidden = 50_000;
        CaffeEstimator estimator = estimator("average", "max_iter: 1");
        Dataset<Row> frame = frame();
        Recipe recipe = new Recipe(estimator, frame.schema(), null, HadoopFiles.onDriver());
        try (Run run = new Run(estimator.setNumWorkers(12), recipe, Cluster.SPARK)) {
            long before = Tasks.nativeBytes();
            run.train(frame, null);
            long each = NativeMemory.ofTraining(recipe, 2 * recipe.parameterBytes);
            long held = Tasks.nativeBytes() - before;
            assertTrue(held < 4 * each, held + " bytes for solvers of " + each);
        }
    }

    @Test
    void eachPassOfAnIterationHasItsOwnRows() {
        CaffeModel model = estimator("average", "max_iter: 2 iter_size: 2").fit(frame());
        assertSameWeights(trainAlone(4 * HALF, 2), model, "hidden", "scores");
    }

    @Test
    void aSavedPipelineTrainsValidatesAndScores() throws IOException {
        CaffeEstimator estimator = estimator("average", "display: 5 test_interval: 10").setMaxIter(20).setShuffle(true)
            .setSyncInterval(10).setValidationIndicatorCol("held").setPredictionCol("prediction").setNumWorkers(3);
        String path = folder.resolve("pipeline").toString();
        new Pipeline().setStages(new PipelineStage[] {estimator}).write().save(path);
        PipelineModel pipeline = Pipeline.load(path).fit(frame().selectExpr("*", "id < 2 or id > 14 as held"));
        CaffeModel model = (CaffeModel) pipeline.stages()[0];

        List<Row> history = model.history().collectAsList();
        assertArrayEquals(new int[] {0, 5, 10, 15, 20}, history.stream().mapToInt(row -> row.getInt(0)).toArray());
        assertTrue(history.get(4).<Double>getAs("loss") < history.get(1).<Double>getAs("loss"));
        assertEquals(0.025, history.get(4).<Double>getAs("learningRate"), 1e-8);
        assertNull(history.get(1).getAs("validation"));
        Net judge = netOf(model.weightsAsBytes(), 11);
        feed(judge, item -> 15 + item);
        Map<String, Double> scores = history.get(4).getJavaMap(4);
        assertEquals(judge.forward(), scores.get("loss"), 1e-5);
        assertEquals(judge.blob("accuracy").read()[0], scores.get("accuracy"), 1e-6);

        List<Row> scored = pipeline.transform(frame().drop("label")).collectAsList();
        assertTrue(scored.stream().filter(row -> row.<Double>getAs("prediction") == row.getInt(1) % 3).count() > 16);
    }

    @Test
    void aNetWithADataLayerTrainsOnItsLmdbAsItDoesWithoutSpark() {
        String data = Paths.get("tests/data/conformance/formats/lmdb_mean_file_crop").toAbsolutePath().toString();
        String layers = net(1).substring(net(1).indexOf(NORMALISER));
        String solver = SGD + "max_iter: 3 net_param { layer { name: 'in' type: 'Data' top: ['x', 'label'] "
            + "transform_param { scale: 0.01 mean_file: '" + data + "/mean.binaryproto' } data_param { source: '" + data
            + "/db' backend: LMDB batch_size: 2 } } " + layers.replace("num_output: 3", "num_output: 100") + " }";
        try (Solver plain = Solver.parse(solver, Options.defaults())) {
            plain.net().saveWeights(folder.resolve("start.caffemodel"));
            CaffeModel model = new CaffeEstimator().setSolver(Cluster.write(folder.resolve("solver.prototxt"), solver))
                .setWeights(folder + "/start.caffemodel").setDevice(Cluster.DEVICE).setNumWorkers(1).setShuffle(false)
                .setInputCol("x", "data").fit(Lmdb.read(Cluster.SPARK, data + "/db"));
            assertArrayEquals(new double[] {0.01}, model.getScale());
            plain.step(3);
            float[] expected = plain.net().parameters("hidden").get(0).read();
            plain.net().loadWeights(model.weightsAsBytes());
            assertClose(expected, plain.net().parameters("hidden").get(0).read());
        }
    }

    @Test
    void trainingResumesFromSnapshotsOnAnyFileSystem() {
        String prefix = "remote:" + folder.resolve("runs/net");
        CaffeEstimator estimator = estimator("average", "snapshot: 2").setSnapshotPrefix(prefix).setResumeFrom(prefix);
        estimator.setMaxIter(3).fit(frame());
        String[] names = folder.resolve("runs").toFile().list((parent, name) -> !name.endsWith(".run"));
        Arrays.sort(names);
        assertEquals("[net_iter_2.caffemodel, net_iter_2.solverstate, net_iter_3.caffemodel, net_iter_3.solverstate]",
            Arrays.toString(names));
        CaffeModel resumed = estimator.setMaxIter(5).fit(frame());
        assertEquals(4, resumed.history().first().getInt(0));
        assertSameWeights(trainAlone(2 * HALF, 5), resumed, "hidden", "scores");

        try (Solver plain = Solver.parse(SGD + "net_param { " + net(1) + " }", Options.defaults())) {
            plain.restore(folder.resolve("runs/net_iter_5.solverstate"));
            assertSameWeights(plain.net(), resumed, "hidden", "scores", "norm");
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"average", "allreduce"})
    void trainingOutlivesAKilledExecutor(String mode) throws Exception {
        killAnExecutor(mode, 2, training -> awaitSnapshot(2, training));
    }

    @Test
    void trainingOutlivesAnExecutorKilledWhileNcclRuns() throws Exception {
        assumeTrue(Cluster.HAS_GPU, "needs a GPU");
        int interval = 400;
        killAnExecutor("allreduce", interval, training -> {
            long start = awaitSnapshot(interval, training);
            long round = awaitSnapshot(2 * interval, training) - start;
            System.out.println("A round of " + interval + " steps took " + round + " ms");
            Background.pause(round * 2 / 3);
        });
    }

    /** Returns the time in milliseconds. */
    private long awaitSnapshot(int iteration, Future<?> training) {
        while (!hasSnapshot(iteration) && !training.isDone()) {
            Background.pause(5);
        }
        return TimeUnit.NANOSECONDS.toMillis(System.nanoTime());
    }

    private boolean hasSnapshot(int iteration) {
        return Files.exists(folder.resolve("run_iter_" + iteration + ".solverstate"));
    }

    /** Trains until the third snapshot, which must be that of an undisturbed run, and come within a minute. */
    private void killAnExecutor(String mode, int interval, Consumer<Future<?>> awaitMoment) throws Exception {
        List<String> executors = Tasks.executorProcesses();
        assertTrue(!executors.contains(Tasks.process()) && !executors.get(0).equals(executors.get(1)));
        int last = 3 * interval;
        CaffeEstimator estimator = estimator(mode, "max_iter: " + last + " snapshot: " + interval)
            .setSnapshotPrefix(folder + "/run").setSlotTimeout(300);
        Dataset<Row> frame = frame();
        CompletableFuture<CaffeModel> training = CompletableFuture.supplyAsync(() -> estimator.fit(frame));
        awaitMoment.accept(training);
        assertEquals(0, new ProcessBuilder("sh", "-c", "kill -9 " + executors.get(0)).start().waitFor());
        assertFalse(hasSnapshot(last), "the kill came too late");
        assertSameWeights(trainAlone(2 * HALF, last), training.get(1, TimeUnit.MINUTES), "hidden", "scores");
        assertTrue(hasSnapshot(interval) && hasSnapshot(2 * interval) && hasSnapshot(last));
        new Slots(Cluster.SPARK.sparkContext(), 300).await(2);
    }

    @Test
    void aWorkerThatCannotFetchItsRowsLeavesNoOtherWaiting() throws Exception {
        new Slots(Cluster.SPARK.sparkContext(), 300).await(2);
        assertEquals(2, CompletableFuture.supplyAsync(Tasks::joinAfterLosingTheShuffle).get(1, TimeUnit.MINUTES));
    }

    @Test
    void aClusterThatStaysTooSmallIsAnError() {
        assertFails(() -> estimator("allreduce", "max_iter: 1").setNumWorkers(3).setSlotTimeout(1).fit(frame()),
            "slots for 3", "only 2");
        Slots slots = new Slots(Cluster.SPARK.sparkContext(), 1);
        assertFails(() -> slots.guard(3, Tasks::runUntilKilled), "slots for 3");
        assertEquals(2, Tasks.executorProcesses().size(), "the abandoned job should have freed its slot");
    }

    @ParameterizedTest
    @ValueSource(strings = {"average", "allreduce"})
    void oneWorkersFailureEndsTheJobWithItsCause(String mode) {
        rows.set(1, RowFactory.create(new float[FEATURES], 99, 1));
        assertFails(() -> estimator(mode, "max_iter: 1").fit(frame()), "99", "loss");
    }

    @Test
    void thereAreNoMoreWorkersThanValidRows() {
        rows.replaceAll(row -> row.getInt(2) == 0 ? row : RowFactory.create(null, 0, row.getInt(2)));
        CaffeEstimator estimator = estimator("allreduce", "max_iter: 2").setHandleInvalid("skip");
        CaffeModel model = estimator.fit(frame());
        assertFails(() -> estimator.fit(frame().filter("id > 0")), "no valid row");
        rows.replaceAll(row -> rows.get(0));
        assertSameWeights(trainAlone(HALF, 2), model, "hidden", "scores");
    }

    @Test
    void badDefinitionsFailOnTheDriver() {
        Dataset<Row> frame = frame();
        String net = folder.resolve("other.prototxt").toString();
        String[][] mistakes = {
            {"layer { name: 'in' type: ", "other.prototxt"},
            {net(HALF).replace("TanH", "Tanh"), "Tanh"},
            {net(HALF).replace("bottom: 'hidden' top: 'scores'", "bottom: 'lost' top: 'scores'"), "lost"},
            {net(HALF).replace("'label'", "'truth'"), "the column 'truth'"},
        };
        for (String[] mistake : mistakes) {
            Cluster.write(folder.resolve("other.prototxt"), mistake[0]);
            assertFailsOnDriver(() -> estimator("average", "max_iter: 1").setNet(net).fit(frame), mistake[1]);
        }
        assertFailsOnDriver(() -> new CaffeEstimator().fit(frame), "setSolver");
        assertFailsOnDriver(() -> estimator("average", "").fit(frame), "max_iter");
        assertFailsOnDriver(() -> estimator("average", "max_iterations: 1").fit(frame), "max_iterations");
        assertFailsOnDriver(() -> estimator("average", "max_iter: 1 type: 'Adamw'").fit(frame), "Adamw");
        assertFailsOnDriver(() -> estimator("average", "max_iter: 1 snapshot: 1").fit(frame), "setSnapshotPrefix");
        assertFailsOnDriver(() -> estimator("average", "max_iter: 1").setSnapshotPrefix(net + "/run").fit(frame), net);
        assertFailsOnDriver(() -> estimator("average", "max_iter: 1").setWeights(net).fit(frame), net);
    }
}
