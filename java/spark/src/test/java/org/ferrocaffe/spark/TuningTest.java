package org.ferrocaffe.spark;

import static org.ferrocaffe.spark.Cluster.SPARK;
import static org.ferrocaffe.spark.Cluster.assertClose;
import static org.ferrocaffe.spark.Cluster.assertFailsOnDriver;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import org.apache.spark.ml.Pipeline;
import org.apache.spark.ml.PipelineModel;
import org.apache.spark.ml.PipelineStage;
import org.apache.spark.ml.evaluation.RegressionEvaluator;
import org.apache.spark.ml.param.ParamMap;
import org.apache.spark.ml.tuning.CrossValidator;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.ferrocaffe.Options;
import org.ferrocaffe.Solver;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/** Many fits of one estimator: its parameters, and whose snapshots each may resume. */
@Timeout(600)
class TuningTest {
    @TempDir
    Path folder;
    private final Dataset<Row> rows = Line.rows(SPARK);

    private CaffeEstimator resuming(String settings) {
        String prefix = folder.resolve("runs/line").toString();
        return Line.estimator(folder, "display: 1 " + settings).setSnapshotPrefix(prefix).setResumeFrom(prefix);
    }

    /** The iterations that the fit took itself. */
    private static int steps(CaffeModel model) {
        return model.history().collectAsList().size();
    }

    private double[] crossValidate(CaffeEstimator estimator) {
        ParamMap[] grid = {new ParamMap().put(estimator.maxIter(), 40), new ParamMap().put(estimator.maxIter(), 1)};
        return new CrossValidator().setEstimator(estimator).setEstimatorParamMaps(grid).setNumFolds(2).setSeed(1)
            .setParallelism(2).setEvaluator(new RegressionEvaluator()).fit(rows).avgMetrics();
    }

    @Test
    void aStockCrossValidatorScoresTheSameWithSnapshotsAsWithout() {
        double[] errors = crossValidate(Line.estimator(folder, ""));
        assertTrue(errors[0] < errors[1] / 3, Arrays.toString(errors));
        assertArrayEquals(errors, crossValidate(resuming("")), 1e-6);
    }

    @Test
    void eachRunResumesOnlyItsOwnSnapshots() {
        CaffeEstimator estimator = resuming("max_iter: 2");
        assertEquals(2, steps(estimator.fit(rows)));
        Dataset<Row> others = rows.selectExpr("x", "if(id = 5, 0, label) as label");
        assertEquals(2, steps(estimator.fit(others)));
        assertEquals(2, steps(estimator.copy(new ParamMap()).setMomentum(0.5).fit(rows)));

        estimator.setMaxIter(3);
        CaffeModel resumed = estimator.fit(others);
        assertEquals(1, steps(resumed));
        assertClose(Line.weights(Line.estimator(folder, "max_iter: 3").fit(others)), Line.weights(resumed));
        assertEquals(1, steps(resuming("max_iter: 3").fit(rows.repartition(3))), "the order of rows does not count");
        assertFailsOnDriver(() -> resuming("max_iter: 1").setResumeFrom(folder + "/runs/line_iter_2.solverstate")
            .fit(rows), "iteration 2", "maxIter");
    }

    @Test
    void aLongerRunIsAnotherIfItsLearningRateDependsOnItsEnd() {
        CaffeEstimator estimator = resuming("lr_policy: 'poly' power: 1");
        estimator.setMaxIter(1).fit(rows);
        assertEquals(2, steps(estimator.setMaxIter(2).fit(rows)));
    }

    /** Releases before the marks wrote just these two files. */
    @Test
    void theFirstRunThatFindsAnUnmarkedSnapshotTakesIt() throws IOException {
        CaffeEstimator estimator = resuming("max_iter: 2");
        estimator.fit(rows);
        Files.delete(folder.resolve("runs/line_iter_2.run"));
        assertEquals(1, steps(estimator.setMaxIter(3).fit(rows)));
        assertEquals(3, steps(estimator.fit(rows.filter("id > 0"))));
    }

    @Test
    void theParametersTakeThePlaceOfTheSolversAndOfTheNetsBatch() {
        CaffeModel model = Line.estimator(folder, "max_iter: 3 momentum: 0.1").setLearningRate(5e-4).setMomentum(0.8)
            .setWeightDecay(20).setBatchSize(5).fit(rows);
        try (Solver plain = Solver.parse(Line.SOLVER.replace("0.1", "0.0005").replace("[2,", "[5,")
            .replace("dim: 2", "dim: 5") + "lr_policy: 'fixed' momentum: 0.8 weight_decay: 20", Options.defaults())) {
            for (int first = 0; first < 15; first += 5) {
                float[] values = new float[5];
                float[] labels = new float[5];
                for (int row = 0; row < 5; row++) {
                    values[row] = (first + row) / 24f;
                    labels[row] = (first + row) / 8f + 1;
                }
                plain.net().blob("x").write(values);
                plain.net().blob("label").write(labels);
                plain.step(1);
            }
            assertClose(new float[] {plain.net().parameters("y").get(0).read()[0],
                plain.net().parameters("y").get(1).read()[0]}, Line.weights(model));
        }
        assertFailsOnDriver(() -> new CaffeEstimator().setLearningRate(Double.NaN), "learningRate");
    }

    @Test
    void aSavedPipelineKeepsItsHistory() throws IOException {
        CaffeEstimator diverging = Line.estimator(folder, "max_iter: 4 display: 1 test_interval: 2")
            .setLearningRate(1e30).setValidationIndicatorCol("held");
        PipelineModel fitted = new Pipeline().setStages(new PipelineStage[] {diverging})
            .fit(rows.selectExpr("*", "id > 20 as held"));
        fitted.write().save(folder + "/saved");
        String history = ((CaffeModel) fitted.stages()[0]).history().collectAsList().toString();
        assertTrue(history.contains("NaN") && history.contains("loss ->"), history);
        assertEquals(history,
            ((CaffeModel) PipelineModel.load(folder + "/saved").stages()[0]).history().collectAsList().toString());
    }

    @Test
    void aFileSystemThatOnlyTheSessionKnowsTakesSnapshotsTwice() {
        SparkSession session = SPARK.newSession();
        session.conf().set("fs.bucket.impl", Cluster.Bucket.class.getName());
        session.conf().set("fs.bucket.impl.disable.cache", "true");
        CaffeEstimator estimator = Line.estimator(folder, "max_iter: 1").setSnapshotPrefix("bucket:" + folder + "/run");
        estimator.setSolver("bucket:" + estimator.getSolver()).fit(Line.rows(session));
        CaffeModel second = estimator.setLearningRate(0.3).fit(Line.rows(session));
        assertArrayEquals(Line.weights(second), Line.weights(CaffeModel.fromFiles(
            Cluster.write(folder.resolve("net.prototxt"), Line.NET), folder + "/run_iter_1.caffemodel")));
        String database = "tests/data/conformance/formats/lmdb_raw/db";
        assertEquals(Lmdb.read(SPARK, Paths.get(database).toAbsolutePath().toString()).count(),
            Lmdb.read(session, "bucket:" + Paths.get(database).toAbsolutePath()).count());
    }
}
