package org.ferrocaffe.spark;

import static org.ferrocaffe.spark.Cluster.SPARK;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.awt.image.BufferedImage;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import javax.imageio.ImageIO;
import org.apache.spark.ml.Pipeline;
import org.apache.spark.ml.PipelineModel;
import org.apache.spark.ml.PipelineStage;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.Resource;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/** Copies the Python package, and runs {@code python/tests} on files from the JVM, which then reads theirs. */
@Tag("clusters")
@Timeout(1200)
class PySparkTest {
    @TempDir
    Path folder;

    private void install() throws IOException, InterruptedException {
        Path site = Files.createDirectory(folder.resolve("site"));
        Programs.run("cp", "-r", "python/ferrocaffe", "python/org", site.toString());
        Path jars = site.resolve("ferrocaffe/spark/jars");
        Programs.run("rm", "-rf", jars.toString());
        for (String path : System.getProperty("executor.class.path").split(":")) {
            if (path.matches(".*/ferrocaffe-[^/]*jar")) {
                Files.copy(Paths.get(path), Files.createDirectories(jars).resolve(Paths.get(path).getFileName()));
            }
        }
    }

    /** The class of each image is the place of its bright stripe. */
    private void writeStripes() throws IOException {
        DataOps data = DataOps.get();
        try (Resource writer = data.writer(folder + "/stripes", "lmdb", true)) {
            for (int row = 0; row < 200; row++) {
                BufferedImage image = new BufferedImage(28, 28, BufferedImage.TYPE_BYTE_GRAY);
                int[] bright = new int[28 * 2];
                Arrays.fill(bright, 155 + row / 2);
                image.getRaster().setPixels(0, 4 + 2 * (row % 10), 28, 2, bright);
                ImageIO.write(image, "png", folder.resolve("stripe.png").toFile());
                data.stage(writer, ("" + row).getBytes(StandardCharsets.UTF_8),
                    data.readImage(folder + "/stripe.png", row % 10, 0, 0, false, ""));
            }
            data.endStaging(writer, true);
        }
    }

    @Test
    void thePackageWorksAndPipelinesLoadInEitherLanguage() throws IOException, InterruptedException {
        String python = System.getenv().getOrDefault("FERROCAFFE_PYSPARK", "");
        assumeTrue(!python.isEmpty(), "PySpark is not installed");
        install();
        writeStripes();
        String lenet = new String(Files.readAllBytes(Paths.get("examples/models/lenet.prototxt")), "UTF-8");
        Net.parse(lenet, Phase.TRAIN, Options.defaults()).saveWeights(folder.resolve("lenet.caffemodel"));
        PipelineModel fitted = new Pipeline().setStages(new PipelineStage[] {Line.estimator(folder, "max_iter: 5")})
            .fit(Line.rows(SPARK));
        fitted.write().save(folder + "/from-jvm");
        fitted.transform(Line.rows(SPARK)).selectExpr("id", "x", "label", "prediction as expected").write()
            .parquet(folder + "/rows");

        ProcessBuilder tests = new ProcessBuilder(python, "python/tests/test_spark.py", folder.toString());
        tests.environment().keySet().removeAll(Arrays.asList("SPARK_HOME", "SPARK_SCALA_VERSION", "CLASSPATH"));
        tests.environment().put("PYTHONPATH", folder + "/site:examples/spark/python");
        tests.environment().put("PYSPARK_PYTHON", python);
        String printed = Programs.run(tests, 0);
        assertTrue(printed.contains("PySpark " + SPARK.version()), printed);

        assertEquals(fitted.transform(Line.rows(SPARK)).collectAsList(),
            PipelineModel.load(folder + "/from-python").transform(Line.rows(SPARK)).collectAsList());
        assertEquals(0.25, ((CaffeEstimator) Pipeline.load(folder + "/unfitted").getStages()[0]).getMomentum());
        assumeTrue(!printed.contains("skipped"), printed);
    }
}
