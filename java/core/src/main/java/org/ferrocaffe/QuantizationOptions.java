package org.ferrocaffe;

import java.util.Arrays;
import java.util.Objects;

/** How {@link Model#quantize} calibrates. It is immutable: each {@code with} method returns a changed copy. */
public final class QuantizationOptions {
    private static final QuantizationOptions DEFAULTS = new QuantizationOptions(0, -1, new String[0]);

    final int images;
    final double maxError;
    final String[] kept;

    private QuantizationOptions(int images, double maxError, String[] kept) {
        this.images = images;
        this.maxError = maxError;
        this.kept = kept;
    }

    /** Returns the options of {@code ferrocaffe quantize}: 100 images, and an error of at most 0.05. */
    public static QuantizationOptions defaults() {
        return DEFAULTS;
    }

    /** Sets the most images to calibrate on. They are spread evenly over the data. */
    public QuantizationOptions withImages(int count) {
        if (count < 1) {
            throw new IllegalArgumentException("calibration needs at least 1 image, not " + count);
        }
        return new QuantizationOptions(count, maxError, kept);
    }

    /** Sets the {@linkplain Quantization#layerErrors() error} beyond which a layer stays in single precision. */
    public QuantizationOptions withMaxError(double error) {
        if (Double.isNaN(error) || error < 0) {
            throw new IllegalArgumentException("the greatest error is " + error + ", but must be at least 0");
        }
        return new QuantizationOptions(images, error, kept);
    }

    /** Names layers that stay in single precision whatever their error. */
    public QuantizationOptions withKeptLayers(String... names) {
        String[] copy = Arrays.stream(names).map(Objects::requireNonNull).toArray(String[]::new);
        return new QuantizationOptions(images, maxError, copy);
    }
}
