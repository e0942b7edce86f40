package org.bytedeco.caffe;

import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.opencv.opencv_core.Mat;
import org.bytedeco.opencv.opencv_core.MatVector;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.Resource;
import org.ferrocaffe.javacpp.internal.Elements;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.IntView;
import org.ferrocaffe.javacpp.internal.Loans;
import org.ferrocaffe.javacpp.internal.Mats;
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

    /**
     * Takes OpenCV's {@code Mat}, for the blob's first sample, or its {@code MatVector}, with an image for each sample.
     * Compilers do not see the two overloads below, so that a program without OpenCV can call the others.
     */
    public void Transform(Pointer images, FloatBlob transformed) {
        transformImages(images, transformed);
    }

    public void Transform(Mat image, FloatBlob transformed) {
        transformImages(image, transformed);
    }

    public void Transform(MatVector images, FloatBlob transformed) {
        transformImages(images, transformed);
    }

    private void transformImages(Object images, FloatBlob transformed) {
        Fields[] datums = Mats.toDatums(images);
        if (Mats.isVector(images) && datums.length != transformed.num()) {
            throw new ShapeException("there are " + datums.length + " images for " + transformed.num() + " samples");
        }
        for (int i = 0; i < datums.length; i++) {
            transform(new Datum(datums[i].proxy()), transformed, i);
        }
    }

    public IntPointer InferBlobShape(Datum datum) {
        return shapeOf(Fields.of(datum));
    }

    public IntPointer InferBlobShape(DatumVector datums) {
        return shapeOf(Elements.of(datums).toArray(new Fields[0]));
    }

    /** Takes OpenCV's {@code Mat} or {@code MatVector}. */
    public IntPointer InferBlobShape(Pointer images) {
        return shapeOf(Mats.toDatums(images));
    }

    public IntPointer InferBlobShape(Mat image) {
        return shapeOf(Mats.toDatums(image));
    }

    public IntPointer InferBlobShape(MatVector images) {
        return shapeOf(Mats.toDatums(images));
    }

    /** The first sample stands for all. */
    private IntPointer shapeOf(Fields... datums) {
        if (datums.length == 0) {
            throw new IllegalArgumentException("an empty vector has no sample to take the shape from");
        }
        int[] sample = DataOps.get().transformedShape(transformer(), datums[0].toBytes());
        return IntView.of(new int[] {datums.length, sample[0], sample[1], sample[2]});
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
