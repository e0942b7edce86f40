package org.ferrocaffe;

import java.util.List;
import java.util.stream.IntStream;
import org.ferrocaffe.internal.HostBuffer;
import org.ferrocaffe.internal.NativeBlob;

/** The blobs of a {@link Layer}. They close with its net. In a layer that works in place, a top is its bottom. */
public final class LayerBlobs {
    int[] needsGradient;

    private final List<Blob> bottoms;
    private final List<Blob> tops;
    private final List<Blob> parameters;

    LayerBlobs(List<NativeBlob> bottoms, List<NativeBlob> tops, List<NativeBlob> parameters) {
        this.bottoms = Blob.wrap(bottoms);
        this.tops = Blob.wrap(tops);
        this.parameters = Blob.wrap(parameters);
    }

    /** Returns the number of inputs. */
    public int bottomCount() {
        return bottoms.size();
    }

    /** Returns an input. */
    public Blob bottom(int index) {
        return bottoms.get(index);
    }

    /** Returns the number of outputs. */
    public int topCount() {
        return tops.size();
    }

    /** Returns an output. */
    public Blob top(int index) {
        return tops.get(index);
    }

    /** Returns a parameter; they are counted in the order of {@link LayerSetup#addParameter}. */
    public Blob parameter(int index) {
        return parameters.get(index);
    }

    /** Tells whether the backward pass must write this bottom's gradient. */
    public boolean bottomNeedsGradient(int index) {
        HostBuffer.checkRange(index, 1, bottoms.size());
        return needsGradient[index] != 0;
    }

    /** Tells whether the backward pass must add to this parameter's gradient. */
    public boolean parameterNeedsGradient(int index) {
        HostBuffer.checkRange(index, 1, parameters.size());
        return needsGradient[bottoms.size() + index] != 0;
    }

    boolean needsAnyGradient() {
        return IntStream.of(needsGradient).anyMatch(flag -> flag != 0);
    }
}
