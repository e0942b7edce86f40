package org.ferrocaffe.bench;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Collections;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Random;
import java.util.function.DoubleSupplier;
import java.util.regex.Pattern;
import java.util.stream.LongStream;
import org.ferrocaffe.Blob;
import org.ferrocaffe.Device;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Precision;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Tensor;

/** Ferrocaffe's side of cpu_tables.py and opencl_tables.py, timed as the peers are. Prints one JSON line. */
public final class TimeCpu {
    private static final String USAGE = "usage: TimeCpu train NET PASSES\n"
        + "       TimeCpu weights NET CAFFEMODEL\n"
        + "       TimeCpu predict NET PASSES CAFFEMODEL INPUT.f32 1x3x224x224 [gpu]";
    private static final double SECONDS = 1;
    private static final double TURN_SECONDS = 0.1;
    private static final int LABELS = 10;

    private TimeCpu() {}

    public static void main(String[] args) throws IOException {
        if (args.length == 3 && "train".equals(args[0])) {
            train(Paths.get(args[1]), Integer.parseInt(args[2]));
        } else if (args.length == 3 && "weights".equals(args[0])) {
            writeWeights(Paths.get(args[1]), Paths.get(args[2]));
        } else if ((args.length == 6 || args.length == 7 && "gpu".equals(args[6])) && "predict".equals(args[0])) {
            Options options = Options.defaults().withDevice(args.length == 7 ? Device.gpu(0) : Device.cpu());
            int[] shape = Pattern.compile("x").splitAsStream(args[5]).mapToInt(Integer::parseInt).toArray();
            Tensor input = read(Paths.get(args[4]), shape);
            predict(Paths.get(args[1]), Integer.parseInt(args[2]), Paths.get(args[3]), input, options);
        } else {
            System.err.println(USAGE);
            System.exit(2);
        }
    }

    private static void train(Path definition, int passes) {
        try (Net net = Net.load(definition, Phase.TRAIN, Options.defaults())) {
            Random random = new Random(1);
            fill(net.blob("data"), random::nextGaussian);
            fill(net.blob("label"), () -> random.nextInt(LABELS));
            float[] loss = new float[1];
            double ms = medianMs(() -> loss[0] = net.forwardBackward(), passes);
            // Each layer has two gradients, but the first has none for its input.
            long products = 3 * products(net).sum() - products(net).findFirst().orElse(0);
            print(ms, loss[0], products, net.device(), net.precision());
        }
    }

    /** Saves what the fillers make. An untrained BatchNorm has the variance 0, which would overflow; it gets 1. */
    private static void writeWeights(Path definition, Path caffemodel) {
        try (Net net = Net.load(definition, Phase.TEST, Options.defaults())) {
            for (String layer : net.layerNames()) {
                List<Blob> parameters = net.parameters(layer);
                if (parameters.size() == 3) {
                    parameters.subList(1, 3).forEach(blob -> fill(blob, () -> 1));
                }
            }
            net.saveWeights(caffemodel);
            System.out.println("{\"products\": " + products(net).sum() + "}");
        }
    }

    /** A call copies the input from the Java heap, and the outputs to it. Turns come from standard input. */
    private static void predict(Path definition, int passes, Path caffemodel, Tensor input, Options options)
            throws IOException {
        try (Model model = Model.load(definition, caffemodel, options); Predictor predictor = model.newPredictor()) {
            Map<String, Tensor> inputs = Collections.singletonMap(model.inputNames().get(0), input);
            Runnable pass = () -> predictor.predict(inputs);
            Timing.medianMs(pass, 1, SECONDS);
            double ms = Timing.medianTurnMs(pass, passes, TURN_SECONDS);
            double squares = 0;
            for (Tensor output : predictor.predict(inputs).values()) {
                for (double value : output.toArray()) {
                    squares += value * value;
                }
            }
            print(ms, Math.sqrt(squares), 0, model.device(), model.precision());
        }
    }

    /** The forward multiply-adds of each layer that has a filter or a matrix. Its top must bear its name. */
    private static LongStream products(Net net) {
        return net.layerNames().stream().filter(layer -> !net.parameters(layer).isEmpty()).mapToLong(layer -> {
            Blob weights = net.parameters(layer).get(0);
            int[] shape = weights.shape();
            return shape.length > 1 ? (long) net.blob(layer).size() * (weights.size() / shape[0]) : 0;
        }).filter(products -> products > 0);
    }

    private static Tensor read(Path file, int[] shape) throws IOException {
        ByteBuffer bytes = ByteBuffer.wrap(Files.readAllBytes(file)).order(ByteOrder.LITTLE_ENDIAN);
        float[] values = new float[bytes.remaining() / Float.BYTES];
        bytes.asFloatBuffer().get(values);
        return Tensor.of(values, shape);
    }

    private static void fill(Blob blob, DoubleSupplier source) {
        float[] values = new float[blob.size()];
        for (int i = 0; i < values.length; i++) {
            values[i] = (float) source.getAsDouble();
        }
        blob.write(values);
    }

    /** After a second of warming up, the median of at least so many passes and a second. */
    private static double medianMs(Runnable pass, int passes) {
        Timing.medianMs(pass, 1, SECONDS);
        return Timing.medianMs(pass, passes, SECONDS);
    }

    private static void print(double ms, double result, long products, Device device, Precision precision) {
        if (!Double.isFinite(result)) {
            throw new IllegalStateException("the result is " + result);
        }
        System.out.println(String.format(Locale.ROOT,
            "{\"ms\": %.4f, \"result\": %g, \"products\": %d, \"held_mib\": %.1f, \"by\": \"%s\", "
                + "\"precision\": \"%s\"}",
            ms, result, products, Ferrocaffe.liveHostBytes() / 1048576.0, device.describe(),
            precision.name().toLowerCase(Locale.ROOT)));
    }
}
