package org.ferrocaffe;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.function.Predicate;

/** What a classifier and a detector share: a predictor with one input, the one blob to read, and the classes' names. */
final class ImageModel implements AutoCloseable {
    final String output;
    private final String input;
    private final List<String> labels;
    private final Predictor predictor;

    /** The model has been through {@link Model#fitTo}. */
    ImageModel(Model model, List<String> labels, String output) {
        this.output = output;
        this.labels = new ArrayList<>(labels);
        input = model.inputNames().get(0);
        predictor = model.newPredictor();
        try {
            predictor.output(output);
        } catch (RuntimeException | Error e) {
            predictor.close();
            throw e;
        }
    }

    /** The only output, or else the only one that is likely. */
    static String chooseOutput(Model model, Predicate<String> isLikely, String wanted) {
        List<String> names = new ArrayList<>(model.outputNames());
        if (names.size() > 1) {
            names.removeIf(isLikely.negate());
        }
        if (names.size() != 1) {
            throw new IllegalArgumentException("name the blob with " + wanted + ": the model's outputs are "
                + model.outputNames());
        }
        return names.get(0);
    }

    Tensor predict(Tensor image) {
        return predictor.predict(Collections.singletonMap(input, image), output).get(output);
    }

    int labelCount() {
        return labels.size();
    }

    /** The name of a class, or its number. */
    String label(int index) {
        boolean isNamed = index >= 0 && index < labels.size() && !labels.get(index).isEmpty();
        return isNamed ? labels.get(index) : Integer.toString(index);
    }

    @Override
    public void close() {
        predictor.close();
    }
}
