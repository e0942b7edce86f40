package org.bytedeco.caffe;

import java.nio.FloatBuffer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.opencv.opencv_core.MatVector;
import org.ferrocaffe.internal.LayerOps;
import org.ferrocaffe.javacpp.internal.Elements;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.Lender;
import org.ferrocaffe.javacpp.internal.Loans;
import org.ferrocaffe.javacpp.internal.Mats;
import org.ferrocaffe.javacpp.internal.Pointers;

/** A layer that delivers the caller's samples in batches, and starts again after the last. */
public class FloatMemoryDataLayer extends FloatBaseDataLayer {
    /** Downcasts a net's layer. */
    public FloatMemoryDataLayer(Pointer p) {
        super(checkCast(p, "MemoryData"));
    }

    public FloatMemoryDataLayer(LayerParameter param) {
        super(withType(param, "MemoryData"));
    }

    /** Borrows {@code n} samples from each pointer's position on: later writes to them are seen. */
    public void Reset(FloatPointer data, FloatPointer label, int n) {
        Loans.feed(layer()).borrow(Lender.of(data), Lender.of(label), n);
    }

    public void Reset(FloatBuffer data, FloatBuffer label, int n) {
        Loans.feed(layer()).borrow(Lender.of(data), Lender.of(label), n);
    }

    /** Copies {@code n} samples. */
    public void Reset(float[] data, float[] label, int n) {
        Loans.feed(layer()).copy(Lender.of(data), Lender.of(label), n);
    }

    /** Replaces the samples with these, transformed as the layer's {@code transform_param} says. */
    public void AddDatumVector(DatumVector datums) {
        Fields[] samples = Elements.of(datums).toArray(new Fields[0]);
        float[] labels = new float[samples.length];
        for (int i = 0; i < labels.length; i++) {
            labels[i] = new Datum(samples[i].proxy()).label();
        }
        add(samples, labels);
    }

    /** The same for OpenCV's images, with a label for each. */
    public void AddMatVector(MatVector images, IntPointer labels) {
        Fields[] samples = Mats.toDatums(images);
        int[] given = Pointers.ints(labels);
        if (given.length < samples.length) {
            throw new IllegalArgumentException(samples.length + " images have only " + given.length + " labels");
        }
        float[] values = new float[samples.length];
        for (int i = 0; i < values.length; i++) {
            values[i] = given[i];
        }
        add(samples, values);
    }

    private void add(Fields[] samples, float[] labels) {
        Loans.feed(layer()).addDatums(Fields.of(layer_param().transform_param()).toBytes(), samples, labels);
    }

    public void set_batch_size(int batchSize) {
        LayerOps.get().setBatchSize(layer().net(), layer().index(), batchSize);
    }

    public int batch_size() {
        return batchShape()[0];
    }

    public int channels() {
        return batchShape()[1];
    }

    public int height() {
        return batchShape()[2];
    }

    public int width() {
        return batchShape()[3];
    }

    private int[] batchShape() {
        return LayerOps.get().batchShape(layer().net(), layer().index());
    }
}
