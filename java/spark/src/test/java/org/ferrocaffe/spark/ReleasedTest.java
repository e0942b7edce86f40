package org.ferrocaffe.spark;

import static org.ferrocaffe.spark.Cluster.SPARK;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Properties;
import java.util.stream.Stream;
import org.apache.spark.ml.PipelineModel;
import org.apache.spark.ml.Transformer;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** What each release saved must keep loading. {@code tests/data/released} has a folder for each. */
@Timeout(600)
class ReleasedTest {
    private static final int ROWS = 64;
    /** Of a sum whose terms are far larger than it, and almost cancel. */
    private static final double TOLERANCE = 1e-3;

    private final Dataset<Row> rows = SPARK.range(ROWS).selectExpr("id",
        "array(cast(id % 8 / 4 as float), cast(id % 3 as float)) as x", "cast(id % 2 as float) as label");

    static Stream<Path> releases() throws IOException {
        return Files.list(Paths.get("tests/data/released").toAbsolutePath()).filter(Files::isDirectory);
    }

    private double weightedSum(Transformer model) {
        return model.transform(rows).selectExpr("sum(cast(fc[0] as double) * id)").first().getDouble(0);
    }

    @ParameterizedTest
    @MethodSource("releases")
    void aModelAndAPipelineGiveTheSameScores(Path release, @TempDir Path folder) throws IOException {
        Properties expected = new Properties();
        try (InputStream file = Files.newInputStream(release.resolve("expected"))) {
            expected.load(file);
        }
        double sum = Double.parseDouble(expected.getProperty("SUM"));
        CaffeModel model = CaffeModel.load(release.resolve("spark-model").toString()).setDevice(Cluster.DEVICE);
        assertEquals(sum, weightedSum(model), TOLERANCE);
        model.write().save(folder + "/again");
        assertEquals(sum, weightedSum(CaffeModel.load(folder + "/again")), TOLERANCE);
        Cluster.assertFails(model::history, "no history");
        PipelineModel pipeline = PipelineModel.load(release.resolve("spark-pipeline").toString());
        ((CaffeModel) pipeline.stages()[0]).setDevice(Cluster.DEVICE);
        assertEquals(sum, weightedSum(pipeline), TOLERANCE);
    }

    @ParameterizedTest
    @MethodSource("releases")
    void anEstimatorKeepsItsParametersAndTrains(Path release) {
        CaffeEstimator estimator = CaffeEstimator.load(release.resolve("spark-estimator").toString());
        assertEquals("solver.prototxt", estimator.getOrDefault(estimator.getParam("solver")));
        assertEquals(1, estimator.getOrDefault(estimator.getParam("numWorkers")));
        // Its paths are relative to the release's folder.
        estimator.setSolver(release.resolve("solver.prototxt").toString())
            .setNet(release.resolve("net.prototxt").toString()).setDevice(Cluster.DEVICE);
        Dataset<Row> scored = estimator.fit(rows).transform(rows);
        assertEquals(ROWS, scored.filter("size(fc) = 2 and prediction = if(fc[0] >= fc[1], 0, 1)").count());
    }

    /** On Spark too, a release wrote its snapshots with the library, and nothing beside them. */
    @ParameterizedTest
    @MethodSource("releases")
    void aResubmittedJobResumesFromASnapshot(Path release, @TempDir Path folder) throws IOException {
        for (String ending : new String[] {"caffemodel", "solverstate"}) {
            Files.copy(release.resolve("from_lmdb_iter_6." + ending), folder.resolve("from_lmdb_iter_6." + ending));
        }
        String net = new String(Files.readAllBytes(release.resolve("lmdb.prototxt")), StandardCharsets.UTF_8);
        CaffeModel model = new CaffeEstimator().setSolver(release.resolve("lmdb_solver.prototxt").toString())
            .setNet(Cluster.write(folder.resolve("net.prototxt"), net.replace("mean.bin", release + "/mean.bin")))
            .setSnapshotPrefix(folder + "/from_lmdb").setResumeFrom(folder + "/from_lmdb").setNumWorkers(1)
            .setDevice(Cluster.DEVICE).setInputCol("x", "data").setMaxIter(7).fit(Lmdb.read(SPARK, release + "/lmdb"));
        assertEquals("[[7]]", model.history().select("iteration").collectAsList().toString());
    }
}
