package org.ferrocaffe.spark;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;

/** A regression that starts from zeros, for tests with or without the shared cluster. */
final class Line {
    static final String NET = "layer { name: 'in' type: 'Input' top: ['x', 'label'] "
        + "input_param { shape { dim: [2, 1] } shape { dim: 2 } } } "
        + "layer { name: 'y' type: 'InnerProduct' bottom: 'x' top: 'y' inner_product_param { num_output: 1 } } "
        + "layer { name: 'loss' type: 'EuclideanLoss' bottom: ['y', 'label'] top: 'loss' }";
    static final String SOLVER = "base_lr: 0.1 random_seed: 1 net_param { " + NET + " } ";

    private Line() {}

    static Dataset<Row> rows(SparkSession spark) {
        return spark.range(0, 24, 1, 2).selectExpr("id", "id / 24 as x", "id / 8 + 1 as label");
    }

    static CaffeEstimator estimator(Path folder, String settings) {
        try {
            String policy = settings.contains("lr_policy") ? "" : " lr_policy: 'fixed'";
            Path solver = Files.write(folder.resolve("solver.prototxt"),
                (SOLVER + settings + policy).getBytes(StandardCharsets.UTF_8));
            return new CaffeEstimator().setSolver(solver.toString()).setDevice("cpu").setNumWorkers(1)
                .setShuffle(false);
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    /** The slope and the intercept. */
    static float[] weights(CaffeModel model) {
        try (Net net = Net.parse(NET, Phase.TEST, Options.defaults())) {
            net.loadWeights(model.weightsAsBytes());
            return new float[] {net.parameters("y").get(0).read()[0], net.parameters("y").get(1).read()[0]};
        }
    }
}
