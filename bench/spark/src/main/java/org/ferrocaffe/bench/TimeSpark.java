package org.ferrocaffe.bench;

import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Iterator;
import java.util.List;
import java.util.Locale;
import java.util.Random;
import java.util.SplittableRandom;
import java.util.concurrent.CompletableFuture;
import java.util.function.IntConsumer;
import java.util.stream.IntStream;
import org.apache.spark.api.java.function.MapPartitionsFunction;
import org.apache.spark.ml.image.ImageSchema;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Encoders;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.functions;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Solver;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.internal.DefinitionOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.spark.CaffeEstimator;
import org.ferrocaffe.spark.CaffeModel;

/** Times scoring and training on two executors of one core each, beside the same work on two threads without Spark. */
public final class TimeSpark {
    private static final int WORKERS = 2;
    private static final int BATCH = 8;
    private static final int TRIALS = 3;
    private static final Options ONE_CORE = Options.defaults().withThreads(1);
    private static final String SOLVER = "base_lr: 1e-6 momentum: 0.9 lr_policy: 'fixed' ";

    private final SparkSession spark = SparkSession.builder().appName("TimeSpark").getOrCreate();
    private final Path nets;

    private TimeSpark(Path nets) {
        this.nets = nets;
    }

    public static void main(String[] args) throws IOException {
        List<String> all = Arrays.asList("scoring", "memory", "rounds");
        List<String> parts = args.length < 2 ? all : Arrays.asList(args).subList(1, args.length);
        if (args.length == 0 || !all.containsAll(parts)) {
            System.err.println("usage: TimeSpark NETS_FOLDER [scoring] [memory] [rounds]");
            System.exit(2);
        }
        TimeSpark bench = new TimeSpark(Paths.get(args[0]));
        try {
            print("Spark %s", bench.spark.version());
            if (parts.contains("scoring")) {
                bench.scoring(640);
            }
            if (parts.contains("memory")) {
                bench.memory(20_000);
            }
            if (parts.contains("rounds")) {
                for (String mode : new String[] {"average", "allreduce"}) {
                    bench.rounds(mode, "lenet", 28, 1, 64, 30);
                    bench.rounds(mode, "resnet50", 224, 3, 1, 9);
                }
            }
        } finally {
            bench.spark.stop();
        }
    }

    private String net(String name, int batch) throws IOException {
        String text = new String(Files.readAllBytes(nets.resolve(name + ".prototxt")), StandardCharsets.UTF_8);
        return text.replaceAll("shape \\{ dim: \\d+", "shape { dim: " + batch);
    }

    /** Rows of random pixels, as an image or as an array. */
    private Dataset<Row> rows(int count, int side, int channels, boolean asImages) {
        DataType type = asImages ? ImageSchema.columnSchema() : DataTypes.createArrayType(DataTypes.FloatType, false);
        byte[] pixels = new byte[side * side * channels];
        new Random(1).nextBytes(pixels);
        Object data = asImages ? RowFactory.create("", side, side, channels, 0, pixels) : noise(pixels.length);
        // Each row is a copy of one in Spark's internal form, as rows that are read from storage are.
        Dataset<Row> one = spark.createDataFrame(Collections.singletonList(RowFactory.create(data)),
            new StructType().add("data", type));
        return spark.range(0, count, 1, WORKERS).crossJoin(functions.broadcast(one))
            .selectExpr("data", "int(id % 10) as label");
    }

    private static float[] noise(int count) {
        SplittableRandom random = new SplittableRandom(1);
        float[] values = new float[count];
        IntStream.range(0, count).forEach(index -> values[index] = (float) random.nextDouble());
        return values;
    }

    private static void consume(Dataset<Row> rows) {
        rows.write().format("noop").mode("overwrite").save();
    }

    /** The bare predictors get ready floats, so all that turns rows into floats and back counts against Spark. */
    private void scoring(int count) throws IOException {
        String text = net("googlenet", BATCH);
        byte[] weights = Net.parse(text, Phase.TEST, ONE_CORE).weightsAsBytes();
        byte[] whole = Engine.get().parseText(Engine.NET, text.getBytes(StandardCharsets.UTF_8));
        byte[] prototxt =
            Engine.get().formatText(Engine.NET, DefinitionOps.get().prune(whole, new String[] {"loss3/classifier"}));
        CaffeModel model = CaffeModel.fromBytes(prototxt, weights).setBatchSize(BATCH);
        try (Model bare = Model.load(prototxt, weights, ONE_CORE)) {
            Predictor[] predictors = {bare.newPredictor(), bare.newPredictor()};
            Tensor inputs = Tensor.of(noise(BATCH * 3 * 224 * 224), bare.shape("data"));
            String[] names = {"bare predictors", "an image column", "an array column"};
            Runnable[] ways = {
                () -> onEachCore(worker ->
                    IntStream.range(0, count / BATCH / WORKERS).forEach(batch -> predictors[worker].predict(inputs))),
                () -> consume(model.transform(rows(count, 224, 3, true))),
                () -> consume(model.transform(rows(count, 224, 3, false))),
            };
            double[] wall = new double[ways.length];
            double[] ticks = new double[ways.length];
            Arrays.fill(wall, Double.MAX_VALUE);
            Arrays.fill(ticks, Double.MAX_VALUE);
            for (int run = 0; run < TRIALS * ways.length; run++) {
                int way = run % ways.length;
                long before = cpuTicks();
                wall[way] = Math.min(wall[way], seconds(ways[way]));
                ticks[way] = Math.min(ticks[way], cpuTicks() - before);
            }
            for (int way = 0; way < ways.length; way++) {
                print("GoogLeNet with %s: %.1f rows a second, %.0f%%; by CPU time %.0f%%", names[way],
                    count / wall[way], 100 * wall[0] / wall[way], 100 * ticks[0] / ticks[way]);
            }
        }
    }

    /** The CPU time of this JVM and of its executors, which other work on the machine disturbs less than the clock. */
    private static long cpuTicks() {
        String self = ManagementFactory.getRuntimeMXBean().getName().split("@")[0];
        long ticks = 0;
        for (String process : Paths.get("/proc").toFile().list((folder, name) -> name.matches("\\d+"))) {
            try {
                String line =
                    new String(Files.readAllBytes(Paths.get("/proc", process, "stat")), StandardCharsets.UTF_8);
                // After the name come the state and the parent; the 12th and 13th are the user and system time.
                String[] fields = line.substring(line.lastIndexOf(')') + 2).split(" ");
                if (process.equals(self) || fields[1].equals(self)) {
                    ticks += Long.parseLong(fields[11]) + Long.parseLong(fields[12]);
                }
            } catch (IOException e) {
                // The process has ended.
            }
        }
        return ticks;
    }

    private void memory(int count) throws IOException {
        String text = net("lenet", BATCH);
        CaffeModel model = CaffeModel.fromBytes(text.getBytes(StandardCharsets.UTF_8),
            Net.parse(text, Phase.TEST, ONE_CORE).weightsAsBytes());
        // The first run only grows the heap to its working size.
        int[] counts = {count, count, 10 * count};
        for (int run = 0; run < counts.length; run++) {
            int interval = counts[run] / WORKERS / 10;
            MapPartitionsFunction<Row, double[]> watch = rows -> peaks(rows, interval);
            List<double[]> peaks = model.transform(rows(counts[run], 28, 1, true))
                .mapPartitions(watch, Encoders.javaSerialization(double[].class)).collectAsList();
            if (run > 0) {
                print("LeNet, %d rows: an executor holds at most %.0f MiB of live heap and %.0f MiB in all",
                    counts[run], peaks.stream().mapToDouble(peak -> peak[0]).max().orElse(0),
                    peaks.stream().mapToDouble(peak -> peak[1]).max().orElse(0));
            }
        }
    }

    /** The most live heap and resident memory, in MiB, seen while the rows go by. */
    private static Iterator<double[]> peaks(Iterator<Row> rows, int interval) throws IOException {
        double[] peaks = new double[2];
        for (long seen = 1; rows.hasNext(); seen++) {
            rows.next();
            if (seen % interval == 0) {
                System.gc();
                peaks[0] = Math.max(peaks[0], ManagementFactory.getMemoryMXBean().getHeapMemoryUsage().getUsed() >> 20);
                String resident = Files.readAllLines(Paths.get("/proc/self/status")).stream()
                    .filter(line -> line.startsWith("VmRSS")).findFirst().orElse("0");
                peaks[1] = Math.max(peaks[1], Long.parseLong(resident.replaceAll("\\D", "")) >> 10);
            }
        }
        return Collections.singleton(peaks).iterator();
    }

    /**
     * A round of one step, less that step without Spark, is all overhead. All steps of {@code allreduce} are one round,
     * so they share the cost of its start.
     */
    private void rounds(String mode, String name, int side, int channels, int batch, int rounds) throws IOException {
        String definition = SOLVER + "net_param { " + net(name, batch) + " }";
        Path solver = Files.createTempFile("solver", ".prototxt");
        solver.toFile().deleteOnExit();
        Files.write(solver, (definition + " display: 1").getBytes(StandardCharsets.UTF_8));
        CaffeModel model = new CaffeEstimator().setSolver(solver.toString()).setNumWorkers(WORKERS).setSyncInterval(1)
            .setMode(mode).setMaxIter(rounds).setScale(1 / 256.0).fit(rows(4 * batch, side, channels, true));
        List<Row> history = model.history().collectAsList();
        List<Double> times = new ArrayList<>();
        for (int round = rounds / 3; round < rounds; round++) {
            times.add(history.get(round).<Double>getAs("seconds") - history.get(round - 1).<Double>getAs("seconds"));
        }
        Collections.sort(times);
        try (Solver first = Solver.parse(definition, ONE_CORE); Solver second = Solver.parse(definition, ONE_CORE)) {
            Solver[] bare = {first, second};
            onEachCore(worker -> {
                bare[worker].net().blob("data").write(noise(batch * channels * side * side));
                bare[worker].step(2);
            });
            double step = seconds(() -> onEachCore(worker -> bare[worker].step(rounds))) / rounds;
            double round = times.get(times.size() / 2);
            print("%s of %s, %.1f MB of weights: a step takes %.3f s, and %.3f s without Spark, so %.3f s is overhead",
                mode, name, model.weightsAsBytes().length / 1e6, round, step, round - step);
        }
    }

    private static void onEachCore(IntConsumer work) {
        CompletableFuture<Void> other =
            CompletableFuture.runAsync(() -> work.accept(1), task -> new Thread(task).start());
        work.accept(0);
        other.join();
    }

    private static double seconds(Runnable work) {
        long start = System.nanoTime();
        work.run();
        return (System.nanoTime() - start) / 1e9;
    }

    private static void print(String format, Object... values) {
        System.out.println(String.format(Locale.ROOT, format, values));
    }
}
