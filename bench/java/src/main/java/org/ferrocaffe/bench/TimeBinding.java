package org.ferrocaffe.bench;

import java.util.Arrays;
import java.util.Locale;
import java.util.Random;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.LayerParameter;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.NetOps;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Times what Java adds: element access, bulk copies, and a call. Each figure is the least of many short trials. */
public final class TimeBinding {
    /** A batch of 100 CIFAR images. */
    private static final int FLOATS = 307_200;
    private static final int PASSES = 200;
    private static final long NANOS_PER_COMPARISON = 3_000_000_000L;

    private TimeBinding() {}

    public static void main(String[] args) {
        float[] values = new float[FLOATS];
        Random random = new Random(1);
        for (int i = 0; i < FLOATS; i++) {
            values[i] = random.nextFloat();
        }
        try (FloatBlob blob = new FloatBlob(new int[] {FLOATS})) {
            FloatPointer pointer = blob.mutable_cpu_data();
            double put = leastNanos(() -> putEach(pointer, values))[0] / FLOATS;
            print("FloatPointer.put(i, x)  %6.2f ns (target: at most 3)", put);

            float[] copy = new float[FLOATS];
            double[] bulk = leastNanos(
                () -> System.arraycopy(values, 0, copy, 0, FLOATS), () -> pointer.put(values), () -> pointer.get(copy));
            print("bulk put                %6.0f %% of System.arraycopy (target: at least 80)",
                100 * bulk[0] / bulk[1]);
            print("bulk get                %6.0f %% of System.arraycopy (target: at least 80)",
                100 * bulk[0] / bulk[2]);
            if (!Arrays.equals(values, copy)) {
                throw new IllegalStateException("the values did not come back");
            }
        }
        timeCalls();
    }

    private static void putEach(FloatPointer pointer, float[] values) {
        for (int i = 0; i < values.length; i++) {
            pointer.put(i, values[i]);
        }
    }

    private static void timeCalls() {
        NetParameter param = new NetParameter();
        param.add_input("x");
        param.add_input_shape().add_dim(16);
        LayerParameter layer = param.add_layer();
        layer.set_name("relu");
        layer.set_type("ReLU");
        layer.add_bottom("x");
        layer.add_top("y");
        try (FloatNet net = new FloatNet(param)) {
            net.blob_by_name("x").mutable_cpu_data().put(0, 1);
            NativeNet inner = Proxy.targetOf(net, NativeNet.class);
            double[] nanos = leastNanos(() -> NetOps.get().forwardRepeatedly(inner, PASSES), () -> {
                for (int i = 0; i < PASSES; i++) {
                    net.Forward();
                }
            });
            double rust = nanos[0] / PASSES / 1e3;
            double java = nanos[1] / PASSES / 1e3;
            print("Forward() of one layer  %6.2f us more than from Rust: %.2f against %.2f (target: at most 3)",
                java - rust, java, rust);
        }
    }

    /** The rivals take turns, so that a busy machine slows them alike. */
    private static double[] leastNanos(Runnable... rivals) {
        double[] least = new double[rivals.length];
        Arrays.fill(least, Double.POSITIVE_INFINITY);
        for (long begin = System.nanoTime(); System.nanoTime() - begin < NANOS_PER_COMPARISON; ) {
            for (int i = 0; i < rivals.length; i++) {
                // The first run brings this rival's own memory into the cache.
                rivals[i].run();
                long start = System.nanoTime();
                rivals[i].run();
                least[i] = Math.min(least[i], System.nanoTime() - start);
            }
        }
        return least;
    }

    private static void print(String format, Object... figures) {
        System.out.println(String.format(Locale.ROOT, format, figures));
    }
}
