package org.ferrocaffe.spark;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.Serializable;
import java.io.UncheckedIOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.TreeMap;
import java.util.stream.Collectors;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.functions;
import org.apache.spark.sql.types.StructType;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The course of a training run, as rows and as lines of the driver's log. */
final class History implements Serializable {
    static final Logger LOG = LoggerFactory.getLogger(CaffeEstimator.class);

    private static final long serialVersionUID = 1;

    private final ArrayList<Entry> entries = new ArrayList<>();
    private double lossSum;
    private int steps;
    private float learningRate;

    /** A row, and an object in the saved JSON. */
    static final class Entry implements Serializable {
        private static final long serialVersionUID = 1;

        public int iteration;
        public Double loss;
        public Double learningRate;
        public double seconds;
        public TreeMap<String, Double> validation;

        private Row toRow() {
            return RowFactory.create(iteration, loss, learningRate, seconds,
                validation == null ? null : validation.keySet().toArray(),
                validation == null ? null : validation.values().toArray());
        }
    }

    static History fromJson(byte[] json, String source) {
        History history = new History();
        try {
            history.entries.addAll(Arrays.asList(new ObjectMapper().readValue(json, Entry[].class)));
        } catch (IOException e) {
            throw HadoopFiles.failure("read", source, e);
        }
        return history;
    }

    byte[] toJson() {
        try {
            return new ObjectMapper().writeValueAsBytes(entries);
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    void addStep(float loss, float rate) {
        lossSum += loss;
        steps++;
        learningRate = rate;
    }

    /** Its loss is the mean since the row before. The scores are null without a validation. */
    void addRow(int iteration, double seconds, TreeMap<String, Double> scores) {
        Entry entry = new Entry();
        entry.iteration = iteration;
        entry.seconds = seconds;
        entry.validation = scores;
        StringBuilder line = new StringBuilder(String.format(Locale.ROOT, "Iteration %d, %.1f s", iteration, seconds));
        if (steps > 0) {
            entry.loss = lossSum / steps;
            entry.learningRate = (double) learningRate;
            line.append(String.format(Locale.ROOT, ", loss = %.4g, lr = %.4g", entry.loss, learningRate));
        }
        if (scores != null) {
            scores.forEach((name, mean) -> line.append(String.format(Locale.ROOT, ", test %s = %.4g", name, mean)));
        }
        LOG.info("{}", line);
        entries.add(entry);
        lossSum = 0;
        steps = 0;
    }

    Dataset<Row> toDataFrame(SparkSession spark) {
        StructType schema = StructType.fromDDL("iteration int not null, loss double, learningRate double, "
            + "seconds double, k array<string>, v array<double>");
        List<Row> rows = entries.stream().map(Entry::toRow).collect(Collectors.toList());
        return spark.createDataFrame(rows, schema).withColumn("validation", functions.expr("map_from_arrays(k, v)"))
            .drop("k").drop("v");
    }
}
