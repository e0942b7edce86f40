package org.ferrocaffe.spark;

import java.io.Serializable;
import java.util.HashMap;
import java.util.TreeMap;

/** What some workers report of a round or a validation, added up. */
final class Sums implements Serializable {
    private static final long serialVersionUID = 1;

    /** Where the workers have left their results, by rank. */
    final TreeMap<Integer, State> states = new TreeMap<>();
    /** For each iteration, and already divided by the number of workers. */
    float[] losses;
    float[] learningRates;
    /** Each output of the test net, times the rows. */
    final TreeMap<String, Double> scores = new TreeMap<>();
    /** Each worker's executor, as Spark names a preferred location. */
    final HashMap<Integer, String> homes = new HashMap<>();

    /** It may take over the other's arrays. */
    Sums add(Sums other) {
        states.putAll(other.states);
        losses = add(losses, other.losses);
        learningRates = learningRates == null ? other.learningRates : learningRates;
        other.scores.forEach((name, sum) -> scores.merge(name, sum, Double::sum));
        homes.putAll(other.homes);
        return this;
    }

    private static float[] add(float[] sum, float[] more) {
        for (int index = 0; sum != null && more != null && index < sum.length; index++) {
            sum[index] += more[index];
        }
        return sum == null ? more : sum;
    }
}
