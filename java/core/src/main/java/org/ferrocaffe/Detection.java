package org.ferrocaffe;

import java.io.Serializable;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Objects;

/**
 * An object that was found. Its box is in pixels of the upright image, and lies within it. It is a plain value, with a
 * bean's getters for libraries such as Jackson.
 */
public final class Detection implements Serializable {
    private static final long serialVersionUID = 1L;

    private final int index;
    private final String label;
    private final float score;
    private final float left;
    private final float top;
    private final float right;
    private final float bottom;

    /** Creates a result. */
    public Detection(int index, String label, float score, float left, float top, float right, float bottom) {
        this.index = index;
        this.label = Objects.requireNonNull(label, "label");
        this.score = score;
        this.left = left;
        this.top = top;
        this.right = right;
        this.bottom = bottom;
    }

    /** The numbers are the class, the score and the corners. */
    Detection(double[] numbers, String label) {
        this((int) numbers[0], label, (float) numbers[1], (float) numbers[2], (float) numbers[3], (float) numbers[4],
            (float) numbers[5]);
    }

    /** Returns the number of the class. In most models 0 is the background. */
    public int index() {
        return index;
    }

    /** Returns the name of the class, or its number if it has none. */
    public String label() {
        return label;
    }

    /** Returns the model's confidence. */
    public float score() {
        return score;
    }

    /** Returns the distance from the image's left edge to the box's left edge. */
    public float left() {
        return left;
    }

    /** Returns the distance from the image's top edge to the box's top edge. */
    public float top() {
        return top;
    }

    /** Returns the distance from the image's left edge to the box's right edge. */
    public float right() {
        return right;
    }

    /** Returns the distance from the image's top edge to the box's bottom edge. */
    public float bottom() {
        return bottom;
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

    /** Returns {@link #left()}. */
    public float getLeft() {
        return left;
    }

    /** Returns {@link #top()}. */
    public float getTop() {
        return top;
    }

    /** Returns {@link #right()}. */
    public float getRight() {
        return right;
    }

    /** Returns {@link #bottom()}. */
    public float getBottom() {
        return bottom;
    }

    private List<Object> fields() {
        return Arrays.<Object>asList(index, label, score, left, top, right, bottom);
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Detection && fields().equals(((Detection) other).fields());
    }

    @Override
    public int hashCode() {
        return fields().hashCode();
    }

    @Override
    public String toString() {
        return String.format(Locale.ROOT, "%s %.4f from (%.1f, %.1f) to (%.1f, %.1f)", label, score, left, top, right,
            bottom);
    }
}
