package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;

/** A layer that delivers samples. */
public class FloatBaseDataLayer extends FloatLayer {
    private static final String TYPES = "Data ImageData MemoryData WindowData";

    public FloatBaseDataLayer(Pointer p) {
        super(checkCast(p, TYPES));
    }

    public FloatBaseDataLayer(LayerParameter param) {
        super(withType(param, TYPES));
    }

    public void DataLayerSetUp(FloatBlobVector bottom, FloatBlobVector top) {
        SetUp(bottom, top);
    }
}
