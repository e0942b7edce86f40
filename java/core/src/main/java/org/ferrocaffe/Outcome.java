package org.ferrocaffe;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/**
 * What one photo of several gave: its results, or its failure. It is a plain value, with a bean's getters for libraries
 * such as Jackson. Failures are equal if their messages are.
 *
 * @param <T> {@link Classification} or {@link Detection}
 */
public final class Outcome<T> implements Serializable {
    private static final long serialVersionUID = 1L;

    private final int height;
    private final int width;
    private final ArrayList<T> results;
    private final RuntimeException failure;

    Outcome(int height, int width, List<T> results) {
        this.height = height;
        this.width = width;
        this.results = new ArrayList<>(results);
        failure = null;
    }

    Outcome(RuntimeException failure) {
        height = 0;
        width = 0;
        results = new ArrayList<>(0);
        this.failure = failure;
    }

    /** Returns the photo's results, or throws its {@link #failure()}. */
    public List<T> get() {
        if (failure != null) {
            throw failure;
        }
        return getResults();
    }

    /** Returns what the photo alone would have thrown, usually a {@link FileException}, or null if it has results. */
    public RuntimeException failure() {
        return failure;
    }

    /** Returns the height of the upright photo, or 0 if it failed. */
    public int height() {
        return height;
    }

    /** Returns the width of the upright photo, or 0 if it failed. */
    public int width() {
        return width;
    }

    /** Returns {@link #height()}. */
    public int getHeight() {
        return height;
    }

    /** Returns {@link #width()}. */
    public int getWidth() {
        return width;
    }

    /** Returns the photo's results, which are none if it failed. */
    public List<T> getResults() {
        return new ArrayList<>(results);
    }

    /** Returns the message of the failure, or null. */
    public String getError() {
        return failure == null ? null : failure.getMessage();
    }

    private List<Object> fields() {
        return Arrays.<Object>asList(height, width, results, getError());
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Outcome && fields().equals(((Outcome<?>) other).fields());
    }

    @Override
    public int hashCode() {
        return fields().hashCode();
    }

    @Override
    public String toString() {
        return String.valueOf(failure == null ? results : failure);
    }
}
