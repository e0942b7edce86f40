package org.ferrocaffe.bench;

import java.util.Locale;
import java.util.Random;
import java.util.function.DoubleSupplier;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatLayer;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.javacpp.Placement;

/**
 * Times {@code ForwardBackward}, or the forward pass, of one net as bench_torch.py times PyTorch: random inputs that
 * stay on the device, and the median of calls that each wait for the loss. Prints one JSON line.
 */
public final class TimeNet {
    private static final double SECONDS = 0.7;
    private static final int FEWEST_CALLS = 5;
    private static final int LABELS = 10;

    private TimeNet() {}

    public static void main(String[] args) {
        boolean inference = args.length == 3 && "inference".equals(args[2]);
        if (args.length != 2 && !inference || !args[0].matches("cpu|gpu")) {
            System.err.println("usage: TimeNet cpu|gpu NET.prototxt [inference]");
            System.exit(2);
        }
        long start = System.nanoTime();
        Caffe.set_mode("gpu".equals(args[0]) ? Caffe.GPU : Caffe.CPU);
        try (FloatNet net = new FloatNet(args[1], inference ? caffe.TEST : caffe.TRAIN)) {
            long filling = System.nanoTime();
            fillInputs(net);
            if (inference) {
                giveUnitVariances(net);
            }
            // Making up the inputs is no part of the start.
            start += System.nanoTime() - filling;
            DoubleSupplier pass = inference ? () -> net.ForwardFrom(0) : net::ForwardBackward;
            pass.getAsDouble();
            double firstSeconds = (System.nanoTime() - start) / 1e9;
            for (int call = 1; call < FEWEST_CALLS; call++) {
                pass.getAsDouble();
            }
            double warmUpSeconds = (System.nanoTime() - start) / 1e9;
            double ms = Timing.medianMs(pass::getAsDouble, FEWEST_CALLS, SECONDS);
            double loss = pass.getAsDouble();
            if (!Double.isFinite(loss)) {
                throw new IllegalStateException("the loss is " + loss);
            }
            System.out.println(String.format(Locale.ROOT,
                "{\"ms\": %.4f, \"first_s\": %.1f, \"warmup_s\": %.1f, \"mib\": %d, \"loss\": %.4f, "
                    + "\"precision\": \"%s\", \"device\": \"%s\"}",
                ms, firstSeconds, warmUpSeconds, Ferrocaffe.liveDeviceBytes() >> 20, loss,
                Placement.precision(net).name().toLowerCase(Locale.ROOT),
                Placement.device(net).describe().replaceAll("[\"\\\\]", "")));
        }
    }

    static void fillInputs(FloatNet net) {
        Random random = new Random(1);
        fill(net.blob_by_name("data"), random::nextGaussian);
        fill(net.blob_by_name("label"), () -> random.nextInt(LABELS));
    }

    /** An untrained BatchNorm has the variance 0, which would overflow within a few layers. PyTorch's starts at 1. */
    private static void giveUnitVariances(FloatNet net) {
        for (FloatLayer layer : net.layers().get()) {
            if ("BatchNorm".equals(layer.type().getString())) {
                fill(layer.blobs().get(1), () -> 1);
                fill(layer.blobs().get(2), () -> 1);
            }
        }
    }

    private static void fill(FloatBlob blob, DoubleSupplier values) {
        FloatPointer data = blob.mutable_cpu_data();
        for (long i = 0; i < data.limit(); i++) {
            data.put(i, (float) values.getAsDouble());
        }
    }
}
