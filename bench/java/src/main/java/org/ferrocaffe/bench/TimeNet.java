package org.ferrocaffe.bench;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Locale;
import java.util.Random;
import java.util.function.DoubleSupplier;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.ferrocaffe.javacpp.Placement;

/**
 * Times {@code ForwardBackward} of one net as bench_torch.py times PyTorch: random inputs that stay on the device,
 * and the median of calls that each wait for the loss. Prints one JSON line.
 */
public final class TimeNet {
    private static final double SECONDS = 0.7;
    private static final int FEWEST_CALLS = 5;
    private static final int LABELS = 10;

    private TimeNet() {}

    public static void main(String[] args) {
        if (args.length != 2 || !args[0].matches("cpu|gpu")) {
            System.err.println("usage: TimeNet cpu|gpu NET.prototxt");
            System.exit(2);
        }
        Caffe.set_mode("gpu".equals(args[0]) ? Caffe.GPU : Caffe.CPU);
        long start = System.nanoTime();
        try (FloatNet net = new FloatNet(args[1], caffe.TRAIN)) {
            Random random = new Random(1);
            fill(net.blob_by_name("data"), random::nextGaussian);
            fill(net.blob_by_name("label"), () -> random.nextInt(LABELS));

            medianMs(net, 0);
            double warmUpSeconds = (System.nanoTime() - start) / 1e9;
            double ms = medianMs(net, SECONDS);
            float loss = net.ForwardBackward();
            if (!Float.isFinite(loss)) {
                throw new IllegalStateException("the loss is " + loss);
            }
            System.out.println(String.format(Locale.ROOT,
                "{\"ms\": %.4f, \"warmup_s\": %.1f, \"loss\": %.4f, \"precision\": \"%s\", \"device\": \"%s\"}",
                ms, warmUpSeconds, loss, Placement.precision(net).name().toLowerCase(Locale.ROOT),
                Placement.device(net).describe().replaceAll("[\"\\\\]", "")));
        }
    }

    private static void fill(FloatBlob blob, DoubleSupplier values) {
        FloatPointer data = blob.mutable_cpu_data();
        for (long i = 0; i < data.limit(); i++) {
            data.put(i, (float) values.getAsDouble());
        }
    }

    private static double medianMs(FloatNet net, double seconds) {
        List<Double> times = new ArrayList<>();
        double total = 0;
        while (times.size() < FEWEST_CALLS || total < seconds) {
            long start = System.nanoTime();
            net.ForwardBackward();
            double elapsed = (System.nanoTime() - start) / 1e9;
            times.add(elapsed);
            total += elapsed;
        }
        Collections.sort(times);
        return 1e3 * times.get(times.size() / 2);
    }
}
