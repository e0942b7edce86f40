package org.ferrocaffe;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/**
 * The outputs of a test net, each averaged over its {@code test_iter} passes. The accuracy of a class is that of all
 * its samples, however they fell into batches.
 */
public final class TestResult {
    private final int iteration;
    private final int netIndex;
    private final float loss;
    private final Map<String, float[]> outputs = new LinkedHashMap<>();

    /** The arguments are those of {@code SolverObserver.onTest}. */
    TestResult(int iteration, int netIndex, float loss, String[] names, int[] counts, float[] values) {
        this.iteration = iteration;
        this.netIndex = netIndex;
        this.loss = loss;
        int start = 0;
        for (int i = 0; i < names.length; i++) {
            outputs.put(names[i], Arrays.copyOfRange(values, start, start + counts[i]));
            start += counts[i];
        }
    }

    /** Returns the number of training iterations done before the test. */
    public int iteration() {
        return iteration;
    }

    /** Returns the net's index in {@link Solver#testNets()}. */
    public int netIndex() {
        return netIndex;
    }

    /** Returns the weighted sum of the losses. */
    public float loss() {
        return loss;
    }

    /** Returns the names of the outputs. */
    public List<String> outputNames() {
        return new ArrayList<>(outputs.keySet());
    }

    /**
     * Returns the values of an output. An accuracy or a loss has one.
     *
     * @throws IllegalArgumentException if there is no such output; the message lists the names
     */
    public float[] output(String name) {
        float[] values = outputs.get(name);
        if (values == null) {
            throw new IllegalArgumentException("the test net has no output '" + name + "'; it has " + outputNames());
        }
        return values.clone();
    }

    @Override
    public String toString() {
        StringBuilder text = new StringBuilder("test net " + netIndex + " at iteration " + iteration + ":");
        outputs.forEach((name, values) -> text.append(' ').append(name).append(' ').append(Arrays.toString(values)));
        return text.toString();
    }
}
