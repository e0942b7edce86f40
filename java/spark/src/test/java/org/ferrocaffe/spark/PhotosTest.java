package org.ferrocaffe.spark;

import static org.ferrocaffe.spark.Cluster.SPARK;
import static org.ferrocaffe.spark.Cluster.assertClose;
import static org.ferrocaffe.spark.Cluster.assertFails;
import static org.ferrocaffe.spark.Cluster.assertFailsOnDriver;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.ferrocaffe.Detection;
import org.ferrocaffe.Detector;
import org.ferrocaffe.Device;
import org.ferrocaffe.Model;
import org.ferrocaffe.Options;
import org.ferrocaffe.Precision;
import org.ferrocaffe.Preprocessing;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/** Detections and classes, beside those of the library for each photo alone. */
@Timeout(600)
class PhotosTest {
    private static final Path SSD = Paths.get("tests/data/forks/small_ssd").toAbsolutePath();
    private static final String[] NAMES = {"nothing", "cat", "dog"};
    /** Its size is open, and its classes are the channels. */
    private static final String BRIGHTEST = "layer { name: 'in' type: 'Input' top: 'data' "
        + "input_param { shape { dim: [1, 3, 0, 0] } } } "
        + "layer { name: 'mean' type: 'Pooling' bottom: 'data' top: 'mean' "
        + "pooling_param { pool: AVE global_pooling: true } }";

    @TempDir
    Path folder;

    @BeforeEach
    void fillTheFolder() throws IOException {
        for (String name : new String[] {"baseline.jpg", "gray.bmp", "555.bmp"}) {
            Files.copy(Paths.get("tests/data/images/kinds", name), folder.resolve(name));
        }
        Cluster.write(folder.resolve("notes.jpg"), "not a photo");
    }

    private Dataset<Row> files() {
        return SPARK.read().format("binaryFile").load(folder.toString()).coalesce(1);
    }

    private Path fileOf(Row row) {
        return folder.resolve(row.<String>getAs("path").replaceFirst(".*/", ""));
    }

    private static CaffeModel detector() {
        return CaffeModel.fromFiles(SSD + "/net.prototxt", SSD + "/weights.caffemodel").setDevice(Cluster.DEVICE)
            .setInputCol("x", "content").setMean(104, 117, 123).setScale(1 / 64.0).setDetectionsCol("found");
    }

    @Test
    void detectionsAreTheDetectorsInEachPhotosPixels() {
        CaffeModel model = detector().setInputSize(15, 19).setCrop(true).setThreshold(0.3).setLabels(NAMES);
        assertFails(() -> model.transform(files()).collect(), "notes.jpg", "handleInvalid");
        Dataset<Row> scored = model.setHandleInvalid("skip").transform(files());
        assertEquals("array<struct<index:int,label:string,score:float,left:float,top:float,right:float,bottom:float>>",
            scored.schema().apply("found").dataType().catalogString());
        assertEquals(files().columns().length + 1, scored.columns().length);
        List<Row> rows = scored.collectAsList();
        assertEquals(3, rows.size());
        Preprocessing steps = Preprocessing.of(3, 15, 19).withCrop().withMean(104, 117, 123).withScale(1f / 64);
        try (Model bare = Model.load(SSD.resolve("net.prototxt"), SSD.resolve("weights.caffemodel"));
            Detector detector = new Detector(bare, steps, Arrays.asList(NAMES))) {
            for (Row row : rows) {
                List<Detection> expected = detector.detect(fileOf(row), 0.3f);
                List<Row> found = row.getList(row.fieldIndex("found"));
                assertFalse(expected.isEmpty());
                assertEquals(expected.size(), found.size());
                for (int index = 0; index < found.size(); index++) {
                    Detection box = expected.get(index);
                    Row own = found.get(index);
                    assertEquals(box.index() + box.label(), own.getInt(0) + own.getString(1));
                    assertClose(new float[] {box.score(), box.left(), box.top(), box.right(), box.bottom()},
                        new float[] {own.getFloat(2), own.getFloat(3), own.getFloat(4), own.getFloat(5),
                            own.getFloat(6)});
                }
            }
        }
    }

    @Test
    void quantisedWeightsAreScoredInInt8(@TempDir Path output) {
        Path int8 = output.resolve("int8.caffemodel");
        Preprocessing steps = Preprocessing.of(3, 15, 19).withMean(104, 117, 123).withScale(1f / 64);
        try (Model exact = Model.load(SSD.resolve("net.prototxt"), SSD.resolve("weights.caffemodel"))) {
            exact.quantize(steps, folder, int8);
        }
        CaffeModel model = CaffeModel.fromFiles(SSD + "/net.prototxt", int8.toString()).setDevice("cpu")
            .setInputCol("x", "content").setMean(104, 117, 123).setScale(1 / 64.0).setDetectionsCol("found")
            .setInputSize(15, 19).setThreshold(0.3).setHandleInvalid("skip");
        for (Precision precision : new Precision[] {Precision.INT8, Precision.FP32}) {
            Options options = Options.defaults().withDevice(Device.cpu()).withPrecision(precision);
            try (Model bare = Model.load(SSD.resolve("net.prototxt"), int8, options);
                Detector detector = new Detector(bare, steps, Arrays.asList(NAMES))) {
                model.setPrecision(precision.name().toLowerCase(Locale.ROOT));
                List<Row> rows = model.transform(files()).collectAsList();
                assertEquals(3, rows.size());
                for (Row row : rows) {
                    Row best = row.<Row>getList(row.fieldIndex("found")).get(0);
                    assertEquals(detector.detect(fileOf(row), 0.3f).get(0).score(), best.getFloat(2), 1e-6);
                }
            }
        }
    }

    @Test
    void classesAreTheLargestScoresWithTheirNames() throws IOException {
        double[] meanImage = new double[3 * 4 * 6];
        Arrays.setAll(meanImage, index -> index);
        CaffeModel model = CaffeModel.fromBytes(BRIGHTEST.getBytes(StandardCharsets.UTF_8),
            Files.readAllBytes(SSD.resolve("weights.caffemodel"))).setDevice(Cluster.DEVICE)
            .setInputCol("data", "image").setClassesCol("best").setTopK(2).setOutputCols("mean").setOutputType("array")
            .setMean(meanImage).setHandleInvalid("keep")
            .setLabelsFile(Cluster.write(folder.resolve("_names"), "blue\r\ngreen\r\nred\r\n"));
        Dataset<Row> images = SPARK.read().format("image").load(folder.toString());
        assertFailsOnDriver(() -> model.transform(images), "setInputSize");
        List<Row> rows = model.setInputSize(4, 6).transform(images)
            .selectExpr("best", "mean", "reverse(array_sort(mean))").collectAsList();
        assertEquals(1, rows.stream().filter(row -> row.isNullAt(0) && row.isNullAt(1)).count());
        rows.stream().filter(row -> !row.isNullAt(0)).forEach(row -> {
            List<Row> best = row.getList(0);
            assertEquals(2, best.size());
            for (int place = 0; place < 2; place++) {
                int index = best.get(place).getInt(0);
                assertEquals(model.getLabels()[index], best.get(place).getString(1));
                assertEquals(row.<Float>getList(1).get(index), best.get(place).getFloat(2), 1e-3);
                assertEquals(row.<Float>getList(2).get(place), best.get(place).getFloat(2), 1e-3);
            }
        });
        assertFailsOnDriver(() -> model.setLabels("one").transform(images), "1 labels", "3 classes");
    }

    @Test
    void aDetectorIsASqlFunctionToo() {
        detector().setThreshold(0).registerFunction(SPARK, "objects");
        files().createOrReplaceTempView("photos");
        Dataset<Row> boxes =
            SPARK.sql("select path, inline(objects(content)) from photos where path not like '%notes%'");
        assertTrue(boxes.queryExecution().optimizedPlan().toString().contains("MapPartitions"));
        assertEquals(3, boxes.filter("right >= left").select("path").distinct().count());
        assertFailsOnDriver(() -> SPARK.sql("select objects(array(1f))"), "detectionsCol", "array<float>");
    }
}
