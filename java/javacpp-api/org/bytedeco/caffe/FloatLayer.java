package org.bytedeco.caffe;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.LayerOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Elements;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.LayerRef;
import org.ferrocaffe.javacpp.internal.Loans;
import org.ferrocaffe.javacpp.internal.Proxy;

/** A layer of a net, which it keeps alive. */
public class FloatLayer extends Proxy {
    public FloatLayer(Pointer p) {
        super(p, LayerRef.class);
    }

    static Pointer checkCast(Pointer p, String... types) {
        LayerRef layer = p == null ? null : targetOf(p, LayerRef.class);
        if (layer != null && !Arrays.asList(types).contains(layer.net.layerType(layer.index))) {
            throw new ClassCastException("layer '" + layer.name() + "' is of type " + layer.net.layerType(layer.index)
                + ", not " + String.join(" or ", types));
        }
        return p;
    }

    LayerRef layer() {
        return targetOf(this, LayerRef.class);
    }

    /** Returns a copy of the layer's definition. */
    public LayerParameter layer_param() {
        return new LayerParameter(Fields.parse("LayerParameter", layer().net.layerDefinition(layer().index)).proxy());
    }

    public BytePointer type() {
        return ByteView.of(layer().net.layerType(layer().index));
    }

    /** Returns the layer's weights. */
    public FloatBlobSharedVector blobs() {
        return new FloatBlobSharedVector(
            Elements.vector("FloatBlobSharedVector", layer().net.layerParams(layer().index)));
    }

    /** Returns a top's loss weight. */
    public float loss(int topIndex) {
        return LayerOps.get().lossWeight(layer().net, layer().index, topIndex);
    }

    public boolean param_propagate_down(int paramId) {
        return LayerOps.get().paramNeedsDiff(layer().net, layer().index, paramId);
    }

    public void set_param_propagate_down(int paramId, boolean value) {
        LayerOps.get().setParamNeedsDiff(layer().net, layer().index, paramId, value);
    }

    public void Reshape(FloatBlobVector bottom, FloatBlobVector top) {
        LayerOps.get().reshape(layer().net, layer().index, settled(bottom), settled(top));
    }

    /** Runs this layer alone, on the net's own blobs or on others, and returns its weighted loss. */
    public float Forward(FloatBlobVector bottom, FloatBlobVector top) {
        NativeNet net = Loans.settle(layer().net, 1);
        float loss = LayerOps.get().forward(net, layer().index, settled(bottom), settled(top));
        settled(top);
        return loss;
    }

    /** It can propagate only to bottoms that the net's {@code bottom_need_backward()} marks. */
    public void Backward(FloatBlobVector top, BoolVector propagateDown, FloatBlobVector bottom) {
        NativeNet net = Loans.settle(layer().net, 0);
        NativeBlob[] bottoms = settled(bottom);
        List<Runnable> restorers = new ArrayList<>();
        for (int i = 0; i < bottoms.length; i++) {
            boolean computed = LayerOps.get().bottomNeedsDiff(net, layer().index, i);
            if (propagateDown.get(i) && !computed) {
                throw new IllegalArgumentException("the net computes no gradient for bottom " + i + " of layer '"
                    + layer().name() + "'; build it with force_backward: true");
            }
            if (computed && !propagateDown.get(i)) {
                restorers.add(saveDiff(bottoms[i]));
            }
        }
        LayerOps.get().backward(net, layer().index, bottoms, settled(top));
        restorers.forEach(Runnable::run);
    }

    /** Returns what puts the diff back. */
    private static Runnable saveDiff(NativeBlob blob) {
        NativeBlob saved = NativeBlob.createEmpty();
        saved.copyFrom(blob, true, true);
        return () -> {
            blob.copyFrom(saved, true, false);
            saved.close();
        };
    }

    private static NativeBlob[] settled(FloatBlobVector blobs) {
        return Loans.settle(Elements.of(blobs));
    }
}
