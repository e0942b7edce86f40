package org.ferrocaffe;

import java.util.Locale;

/** An object that was found. Its box is in pixels of the upright image, and lies within it. */
public final class Detection {
    private final Classification found;
    /** Left, top, right and bottom. */
    private final float[] corners;

    /** The numbers are the class, the score and the corners. */
    Detection(double[] numbers, String label) {
        found = new Classification(numbers, label);
        corners = new float[] {(float) numbers[2], (float) numbers[3], (float) numbers[4], (float) numbers[5]};
    }

    /** Returns the number of the class. In most models 0 is the background. */
    public int index() {
        return found.index();
    }

    /** Returns the name of the class, or its number if it has none. */
    public String label() {
        return found.label();
    }

    /** Returns the model's confidence. */
    public float score() {
        return found.score();
    }

    /** Returns the distance from the image's left edge to the box's left edge. */
    public float left() {
        return corners[0];
    }

    /** Returns the distance from the image's top edge to the box's top edge. */
    public float top() {
        return corners[1];
    }

    /** Returns the distance from the image's left edge to the box's right edge. */
    public float right() {
        return corners[2];
    }

    /** Returns the distance from the image's top edge to the box's bottom edge. */
    public float bottom() {
        return corners[3];
    }

    @Override
    public String toString() {
        return String.format(Locale.ROOT, "%s from (%.1f, %.1f) to (%.1f, %.1f)", found, left(), top(), right(),
            bottom());
    }
}
