package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.types.StructType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

@Timeout(600)
class TruncatedImageTest {
    private static final String NET = "layer { name: 'in' type: 'Input' top: ['data', 'label'] "
        + "input_param { shape { dim: [2, 3, 4, 4] } shape { dim: 2 } } } "
        + "layer { name: 'fc' type: 'InnerProduct' bottom: 'data' top: 'fc' inner_product_param { num_output: 2 } } "
        + "layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: ['fc', 'label'] top: 'loss' }";

    @TempDir
    Path folder;

    @Test
    void trainingTakesACutJpegAndScoringRefusesIt() throws IOException {
        byte[] whole = Files.readAllBytes(Paths.get("tests/data/images/kinds/baseline.jpg"));
        List<Row> rows = Arrays.asList(RowFactory.create(whole, 0),
            RowFactory.create(Arrays.copyOf(whole, whole.length - 40), 1));
        Dataset<Row> frame = Cluster.frame(rows, StructType.fromDDL("data binary, label int"));
        String solver = "base_lr: 0.001 lr_policy: 'fixed' max_iter: 1 net: '"
            + Cluster.write(folder.resolve("net.prototxt"), NET) + "'";
        CaffeModel model = new CaffeEstimator().setNumWorkers(1).setDevice(Cluster.DEVICE)
            .setSolver(Cluster.write(folder.resolve("solver.prototxt"), solver)).fit(frame);
        Cluster.assertFails(() -> model.transform(frame).collectAsList(), "truncated");
        assertEquals(1, model.setHandleInvalid("skip").transform(frame).collectAsList().size());
    }
}
