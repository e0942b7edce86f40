package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.Resource;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.Loans;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Crops, mirrors, subtracts the mean and scales. */
public class FloatDataTransformer extends Proxy {
    public FloatDataTransformer(Pointer p) {
        super(checkKind(p, FloatDataTransformer.class), Resource.class);
    }

    public FloatDataTransformer(TransformationParameter param, int phase) {
        super(DataOps.get().transformer(Fields.of(param).toBytes(), phase));
    }

    private Resource transformer() {
        return targetOf(this, Resource.class);
    }

    /** Seeds the crops and the mirroring from the calling thread's random state. */
    public void InitRand() {
        DataOps.get().reseed(transformer());
    }

    /** Fills the blob's first sample. */
    public void Transform(Datum datum, FloatBlob transformed) {
        transform(datum, transformed, 0);
    }

    public void Transform(DatumVector datums, FloatBlob transformed) {
        for (int i = 0; i < datums.size(); i++) {
            transform(datums.get(i), transformed, i);
        }
    }

    /** An empty blob is given the shape of the result. */
    public void Transform(FloatBlob input, FloatBlob transformed) {
        NativeBlob output = transformed.settled();
        DataOps.get().transformBlob(transformer(), input.settled(), output);
        Loans.settle(output);
    }

    private void transform(Datum datum, FloatBlob transformed, int sample) {
        NativeBlob output = transformed.settled();
        DataOps.get().transformDatum(transformer(), Fields.of(datum).toBytes(), output, sample);
        Loans.settle(output);
    }
}
