package org.ferrocaffe.spark;

import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.functions;
import org.apache.spark.sql.types.StructType;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The course of a training run, as rows and as lines of the driver's log. */
final class History {
    static final Logger LOG = LoggerFactory.getLogger(CaffeEstimator.class);

    private final List<Row> rows = new ArrayList<>();
    private double lossSum;
    private int steps;
    private float learningRate;

    void addStep(float loss, float rate) {
        lossSum += loss;
        steps++;
        learningRate = rate;
    }

    /** Its loss is the mean since the row before. The scores are null without a validation. */
    void addRow(int iteration, double seconds, Map<String, Double> scores) {
        StringBuilder line = new StringBuilder(String.format(Locale.ROOT, "Iteration %d, %.1f s", iteration, seconds));
        if (steps > 0) {
            line.append(String.format(Locale.ROOT, ", loss = %.4g, lr = %.4g", lossSum / steps, learningRate));
        }
        if (scores != null) {
            scores.forEach((name, mean) -> line.append(String.format(Locale.ROOT, ", test %s = %.4g", name, mean)));
        }
        LOG.info("{}", line);
        rows.add(RowFactory.create(iteration, steps == 0 ? null : lossSum / steps,
            steps == 0 ? null : (double) learningRate, seconds, scores == null ? null : scores.keySet().toArray(),
            scores == null ? null : scores.values().toArray()));
        lossSum = 0;
        steps = 0;
    }

    Dataset<Row> toDataFrame(SparkSession spark) {
        StructType schema = StructType.fromDDL("iteration int not null, loss double, learningRate double, "
            + "seconds double, k array<string>, v array<double>");
        return spark.createDataFrame(rows, schema).withColumn("validation", functions.expr("map_from_arrays(k, v)"))
            .drop("k").drop("v");
    }
}
