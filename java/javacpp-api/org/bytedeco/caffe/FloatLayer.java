package org.bytedeco.caffe;

import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Elements;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.LayerRef;
import org.ferrocaffe.javacpp.internal.Proxy;

/** A layer of a net, which it keeps alive. */
public class FloatLayer extends Proxy {
    public FloatLayer(Pointer p) {
        super(p, LayerRef.class);
    }

    private LayerRef layer() {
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
}
