package org.ferrocaffe.bench;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.FloatBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.time.Duration;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Queue;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Phaser;
import java.util.function.IntConsumer;
import java.util.stream.IntStream;
import org.ferrocaffe.Device;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Server;
import org.ferrocaffe.ServerOptions;
import org.ferrocaffe.Tensor;

/** Ferrocaffe's side of serving_jobs.py. Prints one JSON line. */
public final class TimeServing {
    private static final String USAGE =
        "usage: TimeServing array|callers|pyramid|predictors|server|million cpu|gpu NET CAFFEMODEL SECONDS";
    /** A GPU replays a plan from its third pass on. */
    private static final int WARM_UP_CALLS = 3;
    private static final int CALLERS = 64;
    private static final int SCALES = 12;
    private static final int NEW_SIZES = 41;
    private static final int MEMORY_THREADS = 32;
    private static final int MEMORY_CALLS = 20;

    private final Model model;
    private final double seconds;
    private final StringBuilder figures = new StringBuilder();
    /** Of the first input. */
    private final int[] shape;

    private TimeServing(Model model, double seconds) {
        this.model = model;
        this.seconds = seconds;
        shape = model.shape(model.inputNames().get(0));
    }

    public static void main(String[] args) {
        if (args.length != 5 || !args[0].matches("array|callers|pyramid|predictors|server|million")) {
            System.err.println(USAGE);
            System.exit(2);
        }
        Options options = Options.defaults().withDevice("gpu".equals(args[1]) ? Device.gpu(0) : Device.cpu());
        Path definition = Paths.get(args[2]);
        Path weights = Paths.get(args[3]);
        try (Model model = Model.load(definition, weights, options)) {
            TimeServing timer = new TimeServing(model, Double.parseDouble(args[4]));
            if (args[0].matches("array|callers")) {
                timer.resident(definition, weights, options);
            }
            timer.run(args[0]);
            System.out.println("{" + timer.figures + "\"device\": \""
                + model.device().describe().replaceAll("[\"\\\\]", "") + "\"}");
        }
    }

    private void run(String job) {
        switch (job) {
            case "array":
                array();
                break;
            case "callers":
                callers();
                break;
            case "pyramid":
                pyramid();
                break;
            case "predictors":
                predictors();
                break;
            case "server":
                server();
                break;
            default:
                million();
        }
    }

    private void report(String name, double value) {
        figures.append(String.format(Locale.ROOT, "\"%s\": %.4f, ", name, value));
    }

    private static Tensor random(int... sizes) {
        Random random = new Random(1);
        float[] values = new float[Arrays.stream(sizes).reduce(1, Math::multiplyExact)];
        for (int i = 0; i < values.length; i++) {
            values[i] = random.nextFloat();
        }
        return Tensor.of(values, sizes);
    }

    /** An image of another size, over the start of the same values. */
    private Map<String, Tensor> sized(Tensor values, int height, int width) {
        FloatBuffer start = values.buffer();
        start.limit(shape[1] * height * width);
        return named(Tensor.of(start, 1, shape[1], height, width));
    }

    private Map<String, Tensor> named(Tensor input) {
        return Collections.singletonMap(model.inputNames().get(0), input);
    }

    private double warmMedianMs(Runnable call) {
        Timing.medianMs(call, WARM_UP_CALLS, seconds / 4);
        return Timing.medianMs(call, WARM_UP_CALLS, seconds);
    }

    /** A pass over an input that stays where the net runs. */
    private void resident(Path definition, Path weights, Options options) {
        try (Net net = Net.load(definition, Phase.TEST, options)) {
            net.loadWeights(weights);
            net.blob(model.inputNames().get(0)).write(random(shape).buffer());
            report("resident_ms", warmMedianMs(net::forward));
        }
    }

    private void array() {
        Tensor batch = random(shape);
        try (Predictor predictor = model.newPredictor()) {
            report("ms", warmMedianMs(() -> predictor.predict(batch)));
        }
    }

    /** Single images from many threads, and then from one that does not wait. */
    private void callers() {
        Tensor images = random(shape);
        // One batch has the card while the other's callers get their answers, and send again.
        ServerOptions options = ServerOptions.defaults().withBatching(Math.max(1, shape[0] / 2), Duration.ofMillis(4));
        try (Server server = model.newServer(options)) {
            server.warmUp(images.item(0));
            // The first round starts the threads, and pins their buffers.
            latenciesMs(server, images, seconds / 4);
            long passes = server.statistics().passes();
            long start = System.nanoTime();
            double[] sorted = latenciesMs(server, images, seconds);
            report("rate", 1e3 * sorted.length / msSince(start));
            report("median_ms", sorted[sorted.length / 2]);
            report("p99_ms", sorted[sorted.length * 99 / 100]);
            report("batch", (double) sorted.length / (server.statistics().passes() - passes));

            Queue<CompletableFuture<Tensor>> pending = new ArrayDeque<>();
            long asyncStart = System.nanoTime();
            int sent = 0;
            for (; msSince(asyncStart) < 1e3 * seconds; sent++) {
                pending.add(server.predictAsync(images));
                if (pending.size() > WARM_UP_CALLS) {
                    pending.remove().join();
                }
            }
            pending.forEach(CompletableFuture::join);
            report("async_rate", 1e3 * sent * shape[0] / msSince(asyncStart));
        }
    }

    /** Those of all requests that the callers send in so many seconds, sorted. */
    private double[] latenciesMs(Server server, Tensor images, double duration) {
        Queue<Double> times = new ConcurrentLinkedQueue<>();
        long start = System.nanoTime();
        onThreads(CALLERS, thread -> {
            do {
                long sent = System.nanoTime();
                server.predict(images.item(thread % shape[0]));
                times.add(msSince(sent));
            } while (msSince(start) < 1e3 * duration);
        });
        return times.stream().mapToDouble(Double::doubleValue).sorted().toArray();
    }

    /** MTCNN's scales of a 1152 x 648 frame, and then sizes within those that were never seen. */
    private void pyramid() {
        Tensor frame = random(1, shape[1], 648, 1152);
        List<Map<String, Tensor>> scales = new ArrayList<>();
        for (double scale = 1; scales.size() < SCALES; scale *= 0.709) {
            scales.add(sized(frame, (int) Math.ceil(648 * scale), (int) Math.ceil(1152 * scale)));
        }
        try (Predictor predictor = model.newPredictor()) {
            report("ms", warmMedianMs(() -> scales.forEach(predictor::predict)));
            Map<String, FloatBuffer> outputs = new HashMap<>();
            predictor.predict(scales.get(0)).forEach((name, largest) -> outputs.put(name, largest.buffer()));
            report("into_ms", warmMedianMs(() -> scales.forEach(scale -> predictor.predictInto(scale, outputs))));
            for (int visit = 0; visit <= WARM_UP_CALLS; visit++) {
                double[] times = IntStream.range(0, NEW_SIZES).mapToDouble(size -> {
                    Map<String, Tensor> image = sized(frame, 90 + size, 160 + size);
                    long start = System.nanoTime();
                    predictor.predict(image);
                    return msSince(start);
                }).sorted().toArray();
                if (visit == 0 || visit == WARM_UP_CALLS) {
                    report(visit == 0 ? "new_ms" : "known_ms", times[NEW_SIZES / 2]);
                }
            }
        }
    }

    private void predictors() {
        Map<String, Tensor> input = named(random(shape));
        Phaser allOpen = new Phaser(MEMORY_THREADS);
        onThreads(MEMORY_THREADS, thread -> {
            try (Predictor predictor = model.newPredictor()) {
                IntStream.range(0, MEMORY_CALLS).forEach(call -> predictor.predict(input));
                allOpen.arriveAndAwaitAdvance();
            } finally {
                allOpen.forceTermination();
            }
        });
        report("closed_mib", residentMib());
    }

    private void server() {
        Map<String, Tensor> input = named(random(shape));
        try (Server server = model.newServer(ServerOptions.defaults())) {
            onThreads(MEMORY_THREADS,
                thread -> IntStream.range(0, MEMORY_CALLS).forEach(call -> server.predict(input)));
        }
        report("closed_mib", residentMib());
    }

    /** Requests of 1,024 sizes, in batches of any size. It reports the memory after each fifth of them. */
    private void million() {
        Tensor values = random(1, shape[1], 32, 32);
        try (Server server = model.newServer(ServerOptions.defaults().withBatching(8, Duration.ZERO))) {
            for (int fifth = 1; fifth <= 5; fifth++) {
                int seed = fifth * MEMORY_THREADS;
                onThreads(MEMORY_THREADS, thread -> {
                    Random random = new Random(seed + thread);
                    for (int call = 0; call < 200_000 / MEMORY_THREADS; call++) {
                        server.predict(sized(values, 1 + random.nextInt(32), 1 + random.nextInt(32)));
                    }
                });
                report("mib_" + fifth, residentMib());
            }
            report("requests", server.statistics().succeeded());
        }
    }

    private static void onThreads(int count, IntConsumer work) {
        ExecutorService threads = Executors.newFixedThreadPool(count);
        try {
            CompletableFuture.allOf(IntStream.range(0, count)
                .mapToObj(thread -> CompletableFuture.runAsync(() -> work.accept(thread), threads))
                .toArray(CompletableFuture<?>[]::new)).join();
        } finally {
            threads.shutdown();
        }
    }

    private static double msSince(long nanos) {
        return (System.nanoTime() - nanos) / 1e6;
    }

    private static double residentMib() {
        try {
            return Files.readAllLines(Paths.get("/proc/self/status")).stream().filter(line -> line.startsWith("VmRSS:"))
                .mapToLong(line -> Long.parseLong(line.replaceAll("\\D", ""))).sum() / 1024.0;
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }
}
