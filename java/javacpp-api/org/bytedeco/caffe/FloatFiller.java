package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.BlobOps;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Gives a blob its first values, from the calling thread's random state. */
public class FloatFiller extends Proxy {
    public FloatFiller(Pointer p) {
        super(p, byte[].class);
    }

    static Pointer create(FillerParameter param, String type) {
        FillerParameter copy = new FillerParameter(param);
        copy.set_type(type);
        return proxyTo(Fields.of(copy).toBytes());
    }

    static Pointer checkCast(Pointer p, String type) {
        String actual = p == null ? type : typeOf(targetOf(p, byte[].class));
        if (!actual.equals(type)) {
            throw new ClassCastException("the filler is of type " + actual + ", not " + type);
        }
        return p;
    }

    private static String typeOf(byte[] param) {
        return new FillerParameter(Fields.parse("FillerParameter", param).proxy()).type().getString();
    }

    public void Fill(FloatBlob blob) {
        BlobOps.get().fill(blob.settled(), targetOf(this, byte[].class));
        blob.settled();
    }
}
