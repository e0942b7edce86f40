package org.ferrocaffe;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;

/** What the factory of a {@link Layer} learns about its place in the net, and where it declares its parameters. */
public final class LayerSetup {
    final List<int[]> parameterShapes = new ArrayList<>();
    final List<String> fillers = new ArrayList<>();
    boolean loss;
    boolean finished;

    private final String name;
    private final String argument;
    private final String definition;
    private final Phase phase;
    private final List<int[]> bottomShapes = new ArrayList<>();
    private final int topCount;

    /** The arguments are those of {@code JavaLayer.Factory}. */
    LayerSetup(String[] texts, int phase, int[] shapes, int topCount) {
        name = texts[0];
        argument = texts[1];
        definition = texts[2];
        this.phase = Phase.values()[phase];
        for (int at = 0; at < shapes.length; at += shapes[at] + 1) {
            bottomShapes.add(Arrays.copyOfRange(shapes, at + 1, at + 1 + shapes[at]));
        }
        this.topCount = topCount;
    }

    /** Returns the layer's name. */
    public String name() {
        return name;
    }

    /** Returns the text of {@code python_param { param_str: "..." }}, which is empty if there is none. */
    public String argument() {
        return argument;
    }

    /** Returns the layer's whole definition, as prototxt. */
    public String definition() {
        return definition;
    }

    /** Returns the phase of the layer. */
    public Phase phase() {
        return phase;
    }

    /** Returns the number of bottoms. */
    public int bottomCount() {
        return bottomShapes.size();
    }

    /** Returns the shape that a bottom has while the net is built. */
    public int[] bottomShape(int index) {
        return bottomShapes.get(index).clone();
    }

    /** Returns the number of tops that the definition names. */
    public int topCount() {
        return topCount;
    }

    /**
     * Declares the next parameter. It is trained, saved, loaded and shared like that of any layer.
     *
     * @param filler its first values, as the text of a Caffe filler: {@code "type: 'xavier'"}, {@code "value: 1"}, or
     *     {@code ""} for zeros
     * @param shape the length of each axis
     * @throws IllegalStateException once the factory has returned
     */
    public void addParameter(String filler, int... shape) {
        checkUnfinished();
        int[] copy = shape.clone();
        fillers.add(Objects.requireNonNull(filler, "filler"));
        parameterShapes.add(copy);
    }

    /**
     * Makes the first top a loss, of weight 1 unless the definition gives another. The backward pass finds the weight
     * in that top's gradient.
     *
     * @throws IllegalStateException once the factory has returned
     */
    public void markAsLoss() {
        checkUnfinished();
        loss = true;
    }

    private void checkUnfinished() {
        if (finished) {
            throw new IllegalStateException("layer '" + name + "' is built; only its factory can declare anything");
        }
    }
}
