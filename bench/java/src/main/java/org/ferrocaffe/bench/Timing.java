package org.ferrocaffe.bench;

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
        Collections.sort(times);
        return 1e3 * times.get(times.size() / 2);
    }
}
