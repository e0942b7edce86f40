package org.ferrocaffe;

import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** What int8 costs a model, as {@code ferrocaffe quantize} tells it. It is measured on the calibration's images. */
public final class Quantization {
    private static final int TOTALS = 3;
    private static final int FORMS = 2;

    private final int images;
    private final double agreement;
    private final double outputError;
    private final Map<String, Double> layerErrors = new LinkedHashMap<>();
    private final List<String> keptLayers = new ArrayList<>();
    private final String text;
    private final String json;

    /** The numbers are the totals, then each layer's error and precision. The texts are the forms and the names. */
    Quantization(Object[] table) {
        double[] numbers = (double[]) table[0];
        String[] texts = (String[]) table[1];
        images = (int) numbers[0];
        agreement = numbers[1];
        outputError = numbers[2];
        text = texts[0];
        json = texts[1];
        for (int layer = 0; FORMS + layer < texts.length; layer++) {
            layerErrors.put(texts[FORMS + layer], numbers[TOTALS + 2 * layer]);
            if (numbers[TOTALS + 2 * layer + 1] == 0) {
                keptLayers.add(texts[FORMS + layer]);
            }
        }
    }

    /** Returns the number of images that it was calibrated on. */
    public int images() {
        return images;
    }

    /** Returns the share of single precision's likeliest classes, or detections, that int8 has too; NaN without any. */
    public double agreement() {
        return agreement;
    }

    /** Returns the norm of what int8 changes in the output, over the output's norm; NaN for a detector. */
    public double outputError() {
        return outputError;
    }

    /** Returns the same for each layer that can run in int8, taken by itself, in the net's order. */
    public Map<String, Double> layerErrors() {
        return Collections.unmodifiableMap(layerErrors);
    }

    /** Returns those of them that stay in single precision. */
    public List<String> keptLayers() {
        return Collections.unmodifiableList(keptLayers);
    }

    /** Returns what the command prints with {@code -json}. */
    public String toJson() {
        return json;
    }

    /** Returns the tables that the command prints. */
    @Override
    public String toString() {
        return text;
    }
}
