package org.ferrocaffe;

import java.util.Locale;

/** A class, and its score for an image. */
public final class Classification {
    private final int index;
    private final String label;
    private final float score;

    /** The numbers start with the class and the score. */
    Classification(double[] numbers, String label) {
        index = (int) numbers[0];
        score = (float) numbers[1];
        this.label = label;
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

    @Override
    public String toString() {
        return String.format(Locale.ROOT, "%s %.4f", label, score);
    }
}
