package org.ferrocaffe.bench;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Locale;
import java.util.function.Supplier;
import org.ferrocaffe.Device;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;

/** Java's side of python_tables.py, timed as time_pycaffe.py is. Prints one JSON line. */
public final class TimeForward {
    private static final double WARM_UP_SECONDS = 2;
    private static final double TURN_SECONDS = 0.1;

    private TimeForward() {}

    public static void main(String[] args) throws IOException {
        if (args.length != 4) {
            System.err.println("usage: TimeForward cpu|gpu NET CAFFEMODEL INPUT.f32");
            System.exit(2);
        }
        Options options = Options.defaults().withDevice("gpu".equals(args[0]) ? Device.gpu(0) : Device.cpu());
        try (Net net = Net.load(Paths.get(args[1]), Phase.TEST, options)) {
            net.loadWeights(Paths.get(args[2]));
            float[] data = new float[net.blob("data").size()];
            ByteBuffer.wrap(Files.readAllBytes(Paths.get(args[3]))).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer()
                .get(data);
            String output = net.outputNames().get(0);
            Supplier<float[]> predict = () -> {
                net.blob("data").write(data);
                net.forward();
                return net.blob(output).read();
            };
            Timing.medianMs(predict::get, 1, WARM_UP_SECONDS);
            double ms = Timing.medianTurnMs(predict::get, 1, TURN_SECONDS);
            double squares = 0;
            for (double value : predict.get()) {
                squares += value * value;
            }
            System.out.println(String.format(Locale.ROOT, "{\"ms\": %.4f, \"result\": %g, \"by\": \"%s\"}", ms,
                Math.sqrt(squares), net.device().describe()));
        }
    }
}
