package org.ferrocaffe.spark;

import static org.ferrocaffe.spark.Cluster.SPARK;
import static org.ferrocaffe.spark.Cluster.assertClose;
import static org.ferrocaffe.spark.Cluster.assertFails;
import static org.ferrocaffe.spark.Cluster.assertFailsOnDriver;
import static org.ferrocaffe.spark.Tasks.residents;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.awt.image.BufferedImage;
import java.awt.image.DataBufferByte;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import javax.imageio.ImageIO;
import org.apache.spark.ml.Pipeline;
import org.apache.spark.ml.PipelineModel;
import org.apache.spark.ml.PipelineStage;
import org.apache.spark.ml.attribute.AttributeGroup;
import org.apache.spark.ml.image.ImageSchema;
import org.apache.spark.ml.linalg.SQLDataTypes;
import org.apache.spark.ml.linalg.Vector;
import org.apache.spark.ml.linalg.Vectors;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.Tensor;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/** A model's columns, beside what a bare predictor gives for each row alone. */
@Timeout(600)
class ScoringTest {
    private static final int ROWS = 11;
    private static final String DEPLOY = "layer { name: 'in' type: 'Input' top: 'data' "
        + "input_param { shape { dim: [4, 3, 5, 6] } } } "
        + "layer { name: 'conv' type: 'Convolution' bottom: 'data' top: 'conv' "
        + "convolution_param { num_output: 2 kernel_size: 3 weight_filler { type: 'xavier' } } } "
        + "layer { name: 'fc' type: 'InnerProduct' bottom: 'conv' top: 'fc' "
        + "inner_product_param { num_output: 5 weight_filler { type: 'xavier' } } } ";
    private static final String JUDGES = "layer { name: 'labels' type: 'Input' top: 'label' "
        + "input_param { shape { dim: 4 } } } "
        + "layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: ['fc', 'label'] top: 'loss' } ";
    private static final byte[] WEIGHTS = Net.parse(DEPLOY, Phase.TEST, Options.defaults()).weightsAsBytes();
    private static final Model BARE = Model.load(bytes(DEPLOY), WEIGHTS, Options.defaults());
    private static final StructType SCHEMA = new StructType().add("id", "int").add("file", "binary")
        .add("image", ImageSchema.columnSchema()).add("data", "array<float>").add("nested", "array<array<double>>")
        .add("vector", SQLDataTypes.VectorType());

    @TempDir
    Path folder;
    private final List<Tensor> inputs = new ArrayList<>();
    private final List<Row> rows = new ArrayList<>();

    ScoringTest() throws IOException {
        Random random = new Random(1);
        for (int id = 0; id < ROWS; id++) {
            BufferedImage image = new BufferedImage(7 + id, 9, BufferedImage.TYPE_3BYTE_BGR);
            byte[] pixels = ((DataBufferByte) image.getRaster().getDataBuffer()).getData();
            random.nextBytes(pixels);
            ByteArrayOutputStream file = new ByteArrayOutputStream();
            ImageIO.write(image, "bmp", file);
            inputs.add(BARE.preprocessing().withResize(8, 7).withMean(100, 110, 120).withScale(0.01f).withRgbOrder()
                .apply(file.toByteArray()));
            float[] floats = inputs.get(id).toArray();
            double[] doubles = IntStream.range(0, floats.length).mapToDouble(index -> floats[index]).toArray();
            Object[] nested = {Arrays.copyOf(doubles, 45), Arrays.copyOfRange(doubles, 45, 90)};
            rows.add(RowFactory.create(id, file.toByteArray(), RowFactory.create("", 9, 7 + id, 3, 16, pixels), floats,
                nested, id % 2 == 0 ? Vectors.dense(doubles) : Vectors.dense(doubles).toSparse()));
        }
    }

    private static byte[] bytes(String text) {
        return text.getBytes(StandardCharsets.UTF_8);
    }

    private static CaffeModel model(String net) {
        return CaffeModel.fromBytes(bytes(net), WEIGHTS).setDevice(Cluster.DEVICE).setBatchSize(3).setResize(8, 7)
            .setMean(100, 110, 120).setScale(0.01).setRgb(true);
    }

    /** Of 0, 8 and 3 rows. */
    private Dataset<Row> frame() {
        return Cluster.frame(rows, SCHEMA, 0, 8);
    }

    private void assertScored(Row row, String blob, String column) {
        try (Predictor predictor = BARE.newPredictor()) {
            Map<String, Tensor> given = Collections.singletonMap("data", inputs.get(row.getInt(0)));
            Object value = row.getAs(column);
            List<? extends Number> values = value instanceof Vector
                ? Arrays.stream(((Vector) value).toArray()).boxed().collect(Collectors.toList())
                : row.getList(row.fieldIndex(column));
            float[] actual = new float[values.size()];
            IntStream.range(0, actual.length).forEach(index -> actual[index] = values.get(index).floatValue());
            assertClose(predictor.predict(given, blob).get(blob).toArray(), actual);
        }
    }

    private static int[] ids(List<Row> scored) {
        return scored.stream().mapToInt(row -> row.getInt(0)).toArray();
    }

    @Test
    void everyKindOfColumnGivesThePredictorsAnswersFromOneModelOnEachExecutor() {
        CaffeModel model = model(DEPLOY + JUDGES);
        List<String> columns = Arrays.asList("file", "image", "data", "nested", "vector");
        List<String> before = residents();
        Dataset<Row> scored = frame();
        for (String column : columns) {
            scored = model.setInputCol("data", column).setOutputCols("fc=fc " + column, "conv=conv " + column)
                .setOutputType("data".equals(column) ? "array" : "vector").transform(scored);
        }
        List<Row> results = scored.collectAsList();
        assertArrayEquals(IntStream.range(0, ROWS).toArray(), ids(results));
        for (Row row : results) {
            float[] given = inputs.get(row.getInt(0)).toArray();
            assertEquals(IntStream.range(0, given.length).mapToObj(index -> given[index]).collect(Collectors.toList()),
                row.getList(row.fieldIndex("data")));
            columns.forEach(column -> assertScored(row, "fc", "fc " + column));
            columns.forEach(column -> assertScored(row, "conv", "conv " + column));
        }
        List<String> built = residents();
        built.removeAll(before);
        built.removeIf(key -> key.startsWith("predictors"));
        assertTrue(built.size() == 1 || built.size() == 2, built::toString);
        assertEquals(1, built.stream().distinct().count());
    }

    /** Between two typed steps, Spark may hand a row on without converting it. */
    @Test
    void aTypedStepReadsTheArraysThatWereScoredAndAdded() {
        Dataset<Row> scored = model(DEPLOY).setOutputCols("fc").setOutputType("array").transform(frame());
        assertEquals(Collections.nCopies(ROWS, 5), Tasks.lengths(scored, "fc"));
        assertEquals(Collections.nCopies(ROWS, 90), Tasks.lengths(scored, "data"));
    }

    @Test
    void aNetWithItsBatchSizeBuiltInGetsPaddedBatches() {
        String fixed = "layer { name: 'r' type: 'Reshape' bottom: 'fc' top: 'r' "
            + "reshape_param { shape { dim: [4, -1] } } }";
        List<Row> results = model(DEPLOY + fixed).transform(frame()).collectAsList();
        assertEquals(ROWS, results.size());
        results.forEach(row -> assertScored(row, "fc", "r"));
    }

    @Test
    void inputSizeAndCropGiveAConvolutionalNetAnotherShape() {
        List<Row> results = model(DEPLOY.substring(0, DEPLOY.indexOf("layer { name: 'fc'"))).setResize()
            .setInputCol("data", "file").setInputSize(12, 9).setCrop(true).setOutputCols("data=given", "conv")
            .transform(frame()).collectAsList();
        for (Row row : results) {
            assertEquals(2 * 10 * 7, row.<Vector>getAs("conv").size());
            float[] expected = Preprocessing.of(3, 12, 9).withCrop().withMean(100, 110, 120).withScale(0.01f)
                .withRgbOrder().apply(row.<byte[]>getAs("file")).toArray();
            assertArrayEquals(IntStream.range(0, expected.length).mapToDouble(at -> expected[at]).toArray(),
                row.<Vector>getAs("given").toArray());
        }
        assertEquals(ROWS, results.size());
    }

    @Test
    void invalidRowsFailOrAreSkippedOrKept() {
        rows.set(1, RowFactory.create(1, null, null, null, null, null));
        rows.set(9, RowFactory.create(9, bytes("no image"),
            RowFactory.create("broken.jpg", -1, -1, -1, -1, new byte[0]), new float[7], null, null));
        CaffeModel model = model(DEPLOY).setPredictionCol("class");
        assertFails(() -> model.transform(frame().filter("id = 1")).collect(), "'data'", "null", "handleInvalid");
        assertFails(() -> model.transform(frame().filter("id = 9")).collect(), "7 values", "90", "The row: [9");

        List<Row> kept = model.setInputCol("data", "file").setHandleInvalid("keep").transform(frame()).collectAsList();
        assertArrayEquals(IntStream.range(0, ROWS).toArray(), ids(kept));
        for (Row row : kept) {
            if (row.getInt(0) == 1 || row.getInt(0) == 9) {
                assertTrue(row.getAs("fc") == null && row.getAs("class") == null);
            } else {
                assertScored(row, "fc", "fc");
                assertEquals(row.<Vector>getAs("fc").argmax(), row.<Double>getAs("class"));
            }
        }
        List<Row> left = model.setInputCol("data", "image").setHandleInvalid("skip").transform(frame()).collectAsList();
        assertArrayEquals(new int[] {0, 2, 3, 4, 5, 6, 7, 8, 10}, ids(left));
        left.forEach(row -> assertScored(row, "fc", "fc"));
    }

    @Test
    void aPipelineSavesAndLoadsTheModel() throws IOException {
        CaffeModel model = model(DEPLOY + JUDGES).setInputCol("data", "file").setOutputCol("conv", "features");
        String path = folder.resolve("pipeline").toString();
        new Pipeline().setStages(new PipelineStage[] {model}).fit(frame()).write().save(path);
        PipelineModel loaded = PipelineModel.load(path);
        assertEquals(model.uid(), loaded.stages()[0].uid());
        List<Row> results = loaded.transform(frame()).collectAsList();
        assertEquals(ROWS, results.size());
        results.forEach(row -> assertScored(row, "conv", "features"));
        assertEquals(24, AttributeGroup.fromStructField(loaded.transform(frame()).schema().apply("features")).size());

        Path stage = folder.resolve("pipeline/stages/0_" + model.uid());
        Files.delete(stage.resolve("data/.version.crc"));
        Cluster.write(stage.resolve("data/version"), "3");
        assertFails(() -> CaffeModel.load(stage.toString()), "format 3");
    }

    @Test
    void mistakesFailOnTheDriver() {
        Dataset<Row> frame = frame();
        assertFailsOnDriver(() -> model(DEPLOY.replace("Convolution", "Convolve")), "Convolve");
        assertFailsOnDriver(() -> model(DEPLOY.replace("num_output: 5", "num_output: 6")), "fc", "shape");
        assertFailsOnDriver(() -> CaffeModel.fromFiles("absent.prototxt", "w"), "absent.prototxt");
        assertFailsOnDriver(() -> model(DEPLOY).setOutputCols("fc7").transform(frame), "fc7", "conv");
        assertFailsOnDriver(() -> model(DEPLOY).setOutputCols("fc=id").transform(frame), "'id' exists");
        assertFailsOnDriver(() -> model(DEPLOY).setInputCol("date", "file").transform(frame), "date", "[data]");
        assertFailsOnDriver(() -> model(DEPLOY).transform(frame.drop("data")), "'data'", "setInputCol");
        assertFailsOnDriver(() -> model(DEPLOY).transform(frame.selectExpr("'a' as data")), "string");
        assertFailsOnDriver(() -> model(DEPLOY).setInputCol("data", "file").setMean(1, 2).transform(frame), "mean");
        assertFailsOnDriver(() -> model(DEPLOY + JUDGES).setOutputCols("loss").transform(frame), "batch size 1");
        assertFailsOnDriver(() -> model(DEPLOY).setHandleInvalid("ignore"), "handleInvalid");
    }

    @Test
    void noColumnComesFromALayerWithoutWeights() {
        CaffeModel renamed = model(DEPLOY.replace("name: 'fc'", "name: 'fc_new'"));
        assertFailsOnDriver(() -> renamed.transform(frame()), "'fc_new'", "no weights");
        renamed.setOutputCols("conv").transform(frame()).collectAsList()
            .forEach(row -> assertScored(row, "conv", "conv"));
    }

    @Test
    void theAssignedGpuIsUsedOrItsAbsenceIsAnError() {
        Dataset<Row> scored = model(DEPLOY).setDevice("auto").transform(frame());
        if (Cluster.HAS_GPU) {
            scored.collectAsList().forEach(row -> assertScored(row, "fc", "fc"));
            assertTrue(residents().stream().anyMatch(key -> key.endsWith(" 0 null")), () -> residents().toString());
        } else {
            assertFails(scored::collect, "DeviceException", "GPU");
        }
    }

    @Test
    void anLmdbIsADataFrameOfWhatItsDataLayerReads() {
        for (String name : new String[] {"many_pages", "raw", "float_data", "encoded_png"}) {
            String database = Paths.get("tests/data/conformance/formats/lmdb_" + name + "/db")
                .toAbsolutePath().toString();
            Dataset<Row> frame = Lmdb.read(SPARK, ("raw".equals(name) ? "remote:" : "") + database, 3);
            try (Net reader = Net.parse("layer { name: 'd' type: 'Data' top: ['data', 'label'] data_param { source: '"
                + database + "' backend: LMDB batch_size: 1 } }", Phase.TEST, Options.defaults())) {
                String copy = "layer { name: 'in' type: 'Input' top: 'data' input_param { shape { dim: "
                    + Arrays.toString(reader.blob("data").shape()) + " } } }";
                List<Row> records = CaffeModel.fromBytes(bytes(copy), WEIGHTS).setDevice("cpu")
                    .setOutputCols("data=copy").transform(frame).collectAsList();
                assertFalse(records.isEmpty());
                // One more shows that the layer has come round to the first again.
                for (int index = 0; index <= records.size(); index++) {
                    Row record = records.get(index % records.size());
                    reader.forward();
                    float[] values = reader.blob("data").read();
                    assertEquals(reader.blob("label").read()[0], record.<Integer>getAs("label").floatValue());
                    assertArrayEquals(IntStream.range(0, values.length).mapToDouble(at -> values[at]).toArray(),
                        record.<Vector>getAs("copy").toArray(), name);
                }
            }
        }
        assertFailsOnDriver(() -> Lmdb.read(SPARK, folder.toString()), "data.mdb");
    }
}
