package org.ferrocaffe.examples;

import org.ferrocaffe.Layer;
import org.ferrocaffe.LayerBlobs;
import org.ferrocaffe.LayerSetup;

/** A layer in Java: multiplies by one learned factor, whose first value is the layer's {@code param_str}. */
public final class Gain implements Layer {
    public Gain(LayerSetup setup) {
        setup.addParameter("value: " + Float.parseFloat(setup.argument()), 1);
    }

    @Override
    public void forward(LayerBlobs blobs) {
        blobs.top(0).write(times(blobs.bottom(0).read(), blobs.parameter(0).read()[0]));
    }

    @Override
    public void backward(LayerBlobs blobs) {
        float[] input = blobs.bottom(0).read();
        float[] gradient = blobs.top(0).readGradient();
        float sum = 0;
        for (int i = 0; i < input.length; i++) {
            sum += input[i] * gradient[i];
        }
        blobs.parameter(0).addToGradient(new float[] {sum});
        if (blobs.bottomNeedsGradient(0)) {
            blobs.bottom(0).writeGradient(times(gradient, blobs.parameter(0).read()[0]));
        }
    }

    private static float[] times(float[] values, float factor) {
        for (int i = 0; i < values.length; i++) {
            values[i] *= factor;
        }
        return values;
    }
}
