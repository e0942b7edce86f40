package org.ferrocaffe;

import java.io.Serializable;
import java.util.Locale;
import java.util.Objects;

/** A class, and its score for an image. It is a plain value, with a bean's getters for libraries such as Jackson. */
public final class Classification implements Serializable {
    private static final long serialVersionUID = 1L;

    private final int index;
    private final String label;
    private final float score;

    /** Creates a result. */
    public Classification(int index, String label, float score) {
        this.index = index;
        this.label = Objects.requireNonNull(label, "label");
        this.score = score;
    }

    /** The numbers are the class and the score. */
    Classification(double[] numbers, String label) {
        this((int) numbers[0], label, (float) numbers[1]);
    }

    /** Returns the number of the class, counting from 0. */
    public int index() {
        return index;
    }

    /** Returns the name of the class, or its number if it has none. */
    public String label() {
        return label;
    }

    /** Returns the model's score, which is a probability if the model ends in a Softmax. */
    public float score() {
        return score;
    }

    /** Returns {@link #index()}. */
    public int getIndex() {
        return index;
    }

    /** Returns {@link #label()}. */
    public String getLabel() {
        return label;
    }

    /** Returns {@link #score()}. */
    public float getScore() {
        return score;
    }

    @Override
    public boolean equals(Object other) {
        if (!(other instanceof Classification)) {
            return false;
        }
        Classification that = (Classification) other;
        return index == that.index && label.equals(that.label) && Float.compare(score, that.score) == 0;
    }

    @Override
    public int hashCode() {
        return Objects.hash(index, label, score);
    }

    @Override
    public String toString() {
        return String.format(Locale.ROOT, "%s %.4f", label, score);
    }
}
