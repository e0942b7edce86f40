package org.ferrocaffe;

import java.util.Collections;
import java.util.List;

/** What the {@link Doctor} found. */
public final class Diagnosis {
    private final String text;
    private final String json;
    private final List<String> problems;

    Diagnosis(String text, String json, List<String> problems) {
        this.text = text;
        this.json = json;
        this.problems = Collections.unmodifiableList(problems);
    }

    /** Tells whether there is no problem. */
    public boolean isHealthy() {
        return problems.isEmpty();
    }

    /** Returns each problem with its remedy. */
    public List<String> problems() {
        return problems;
    }

    /** Returns the whole report as {@code ferrocaffe doctor --json} prints it. */
    public String toJson() {
        return json;
    }

    /** Returns the whole report as {@code ferrocaffe doctor} prints it. */
    @Override
    public String toString() {
        return text;
    }
}
