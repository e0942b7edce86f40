package org.ferrocaffe;

import java.io.Serializable;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.CancellationException;

/**
 * How good a {@link Classifier} or a {@link Detector} is, as {@code ferrocaffe evaluate} tells it. It is a plain value.
 * A score that the kind of model does not have is NaN.
 */
public final class Evaluation implements Serializable {
    private static final long serialVersionUID = 1L;
    private static final int TOTALS = 5;
    private static final int FORMS = 3;

    private final int images;
    private final double accuracy;
    private final double topKAccuracy;
    private final double meanAveragePrecision;
    private final ClassScores[] classes;
    private final int[] confusion;
    private final String text;
    private final String json;
    private final String html;
    private final String[] failures;

    /** The numbers are the totals, each class's, and the matrix. The texts are the forms, labels and failures. */
    Evaluation(Object[] table) {
        double[] numbers = (double[]) table[0];
        String[] texts = (String[]) table[1];
        images = (int) numbers[0];
        accuracy = numbers[1];
        topKAccuracy = numbers[2];
        meanAveragePrecision = numbers[3];
        classes = new ClassScores[(int) numbers[4]];
        Arrays.setAll(classes, at -> new ClassScores(texts[FORMS + at], numbers, TOTALS + at * ClassScores.NUMBERS));
        confusion = Arrays.stream(numbers, TOTALS + classes.length * ClassScores.NUMBERS, numbers.length)
            .mapToInt(count -> (int) count).toArray();
        text = texts[0];
        json = texts[1];
        html = texts[2];
        failures = Arrays.copyOfRange(texts, FORMS + classes.length, texts.length);
    }

    static void checkNotInterrupted() {
        if (Thread.currentThread().isInterrupted()) {
            throw new CancellationException("the thread was interrupted");
        }
    }

    /** Returns the number of images that were judged, which leaves out the {@link #failures()}. */
    public int images() {
        return images;
    }

    /** Returns the share of images whose class a classifier finds likeliest. */
    public double accuracy() {
        return accuracy;
    }

    /** Returns the share of images whose class is among the {@code topK} likeliest. */
    public double topKAccuracy() {
        return topKAccuracy;
    }

    /** Returns the mean of a detector's average precisions, over the classes that have objects. */
    public double meanAveragePrecision() {
        return meanAveragePrecision;
    }

    /** Returns the classes that occur or are predicted, in the order of their numbers. */
    public List<ClassScores> classes() {
        return Collections.unmodifiableList(Arrays.asList(classes));
    }

    /**
     * Returns a row for each true class, with a count for each predicted one, both in the order of {@link #classes()}.
     * It has no rows for a detector, or for more than 2,048 classes.
     */
    public int[][] confusion() {
        int[][] rows = new int[confusion.length == 0 ? 0 : classes.length][];
        Arrays.setAll(rows, row -> Arrays.copyOfRange(confusion, row * rows.length, (row + 1) * rows.length));
        return rows;
    }

    /** Returns, for each image that could not be judged, a message that names it and the cause. */
    public List<String> failures() {
        return Collections.unmodifiableList(Arrays.asList(failures));
    }

    /** Returns what the command prints with {@code -json}. */
    public String toJson() {
        return json;
    }

    /** Returns a page that also has the worst mistakes as pictures. It is to be saved as UTF-8, and loads nothing. */
    public String toHtml() {
        return html;
    }

    /** Returns the tables that the command prints. */
    @Override
    public String toString() {
        return text;
    }
}
