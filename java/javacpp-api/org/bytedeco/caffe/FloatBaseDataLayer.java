package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;

/** A layer that delivers samples. */
public class FloatBaseDataLayer extends FloatLayer {
    public FloatBaseDataLayer(Pointer p) {
        super(checkCast(p, "Data", "ImageData", "MemoryData", "WindowData"));
    }
}
