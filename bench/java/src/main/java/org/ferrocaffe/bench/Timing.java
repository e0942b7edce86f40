package org.ferrocaffe.bench;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;

/** How a net's passes are timed. */
final class Timing {
    private Timing() {}

    /** The median of at least so many calls, which together take at least so many seconds. */
    static double medianMs(Runnable pass, int fewestCalls, double seconds) {
        List<Double> times = new ArrayList<>();
        double total = 0;
        while (times.size() < fewestCalls || total < seconds) {
            long start = System.nanoTime();
            pass.run();
            double elapsed = (System.nanoTime() - start) / 1e9;
            times.add(elapsed);
            total += elapsed;
        }
        return 1e3 * median(times);
    }

    /** Times one turn for each line break on standard input, and returns the median turn. It says when it is idle. */
    static double medianTurnMs(Runnable pass, int fewestCalls, double secondsEach) throws IOException {
        List<Double> turns = new ArrayList<>();
        System.out.println("ready");
        while (System.in.read() >= 0) {
            turns.add(medianMs(pass, fewestCalls, secondsEach));
            System.out.println("ready");
        }
        return median(turns);
    }

    private static double median(List<Double> values) {
        Collections.sort(values);
        return values.get(values.size() / 2);
    }
}
