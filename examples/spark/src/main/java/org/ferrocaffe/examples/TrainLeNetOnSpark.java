package org.ferrocaffe.examples;

import static org.apache.spark.sql.functions.col;

import java.io.IOException;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.List;
import java.util.Locale;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.ml.image.ImageSchema;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.spark.CaffeEstimator;
import org.ferrocaffe.spark.CaffeModel;

/** Trains LeNet on Fashion-MNIST on two executors. Submit it from the folder that holds {@code examples/}. */
public final class TrainLeNetOnSpark {
    private static final int ITERATIONS = 4000;
    private static final int SIDE = 28;
    private static final int GREY = (Integer) ImageSchema.javaOcvTypes().get("CV_8UC1");

    private TrainLeNetOnSpark() {}

    public static void main(String[] args) throws IOException {
        if (args.length < 2 || args.length > 3 || args.length == 3 && !args[2].matches("[1-9]\\d{0,8}")) {
            System.err.println("usage: TrainLeNetOnSpark DATA_FOLDER MODEL_FOLDER [ITERATIONS]");
            System.exit(2);
        }
        SparkSession spark = SparkSession.builder().appName("LeNet").getOrCreate();
        double accuracy;
        try {
            System.out.println("Spark " + spark.version() + " on " + spark.sparkContext().master());
            Dataset<Row> training = images(spark, Paths.get(args[0]), "train");
            Dataset<Row> test = images(spark, Paths.get(args[0]), "t10k");

            CaffeModel model = new CaffeEstimator().setSolver("examples/models/lenet_solver.prototxt")
                .setMaxIter(args.length == 3 ? Integer.parseInt(args[2]) : ITERATIONS)
                .setNumWorkers(2).setSyncInterval(100)
                .setInputCol("data", "image").setScale(1 / 256.0).setPredictionCol("prediction")
                .fit(training);
            model.write().overwrite().save(args[1]);
            System.out.println("Saved " + args[1]);

            Dataset<Row> scored = CaffeModel.load(args[1]).transform(test);
            accuracy = (double) scored.filter(col("prediction").equalTo(col("label"))).count() / test.count();
        } finally {
            spark.stop();
        }
        System.out.println(String.format(Locale.ROOT, "accuracy %.4f", accuracy));
    }

    /** The columns {@code image}, in Spark's image schema, and {@code label}. */
    private static Dataset<Row> images(SparkSession spark, Path folder, String split) throws IOException {
        FashionMnist data = new FashionMnist(folder, split);
        List<Row> rows = IntStream.range(0, data.size()).mapToObj(index -> RowFactory.create(
            RowFactory.create(split, SIDE, SIDE, 1, GREY, data.pixels(index)), data.label(index)))
            .collect(Collectors.toList());
        return spark.createDataFrame(JavaSparkContext.fromSparkContext(spark.sparkContext()).parallelize(rows, 4),
            new StructType().add("image", ImageSchema.columnSchema()).add("label", "int"));
    }
}
