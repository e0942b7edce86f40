package org.ferrocaffe;

import java.io.Serializable;

/** How a model does on one class of an {@link Evaluation}. A score that does not exist is NaN. */
public final class ClassScores implements Serializable {
    static final int NUMBERS = 5;
    private static final long serialVersionUID = 1L;

    private final String label;
    private final int index;
    private final int count;
    private final double precision;
    private final double recall;
    private final double averagePrecision;

    ClassScores(String label, double[] numbers, int start) {
        this.label = label;
        index = (int) numbers[start];
        count = (int) numbers[start + 1];
        precision = numbers[start + 2];
        recall = numbers[start + 3];
        averagePrecision = numbers[start + 4];
    }

    /** Returns the name of the class, or its number if it has none. */
    public String label() {
        return label;
    }

    /** Returns the number of the class, counting from 0. */
    public int index() {
        return index;
    }

    /** Returns the number of its images, or for a detector of its objects. */
    public int count() {
        return count;
    }

    /** Returns the share of its predictions that are right. A detector's count from a score of 0.5 on. */
    public double precision() {
        return precision;
    }

    /** Returns the share of its images or objects that those predictions find. */
    public double recall() {
        return recall;
    }

    /** Returns a detector's average precision, as PASCAL VOC has computed it since 2010. */
    public double averagePrecision() {
        return averagePrecision;
    }
}
