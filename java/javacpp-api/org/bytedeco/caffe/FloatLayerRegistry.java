package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.LayerOps;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Makes the layer that a message names. {@code org.ferrocaffe.Layer} adds types. */
public class FloatLayerRegistry extends Proxy {
    public FloatLayerRegistry(Pointer p) {
        super(p, LayerOps.class);
    }

    public static FloatLayer CreateLayer(LayerParameter param) {
        return new FloatLayer(param);
    }

    public static StringVector LayerTypeList() {
        return new StringVector(LayerOps.get().types());
    }
}
