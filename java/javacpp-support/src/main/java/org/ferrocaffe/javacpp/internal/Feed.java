package org.ferrocaffe.javacpp.internal;

import org.ferrocaffe.ShapeException;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.LayerOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.Resource;

/** The samples of a MemoryData layer. Lent ones are copied just before the passes that read them. */
public final class Feed {
    private final NativeNet net;
    private final int layer;
    private NativeBlob data;
    private NativeBlob labels;
    private int count;
    private Lender lentData;
    private Lender lentLabels;
    private Resource transformer;

    Feed(LayerRef layer) {
        this.net = layer.net();
        this.layer = layer.index();
    }

    public synchronized void borrow(Lender newData, Lender newLabels, int samples) {
        int[] shape = shapeOf(samples);
        newData.require((long) samples * shape[1] * shape[2] * shape[3], samples + " samples");
        newLabels.require(samples, samples + " labels");
        if (samples == count) {
            LayerOps.get().reset(net, layer, data, labels, samples);
        } else {
            install(NativeBlob.create(shape), samples);
        }
        lentData = newData;
        lentLabels = newLabels;
    }

    public synchronized void copy(Lender newData, Lender newLabels, int samples) {
        borrow(newData, newLabels, samples);
        fetch(0, samples);
        lentData = null;
        lentLabels = null;
    }

    /** Transforms the datums as the layer's definition says. */
    public synchronized void addDatums(byte[] transformation, Fields[] datums, float[] newLabels) {
        if (transformer == null) {
            transformer = DataOps.get().transformer(transformation, net.phase());
        }
        NativeBlob transformed = NativeBlob.create(shapeOf(datums.length));
        for (int i = 0; i < datums.length; i++) {
            DataOps.get().transformDatum(transformer, datums[i].toBytes(), transformed, i);
        }
        install(transformed, datums.length);
        labels.host(NativeBlob.Part.DATA, true).put(0, newLabels, 0, count);
        lentData = null;
        lentLabels = null;
    }

    private int[] shapeOf(int samples) {
        if (samples < 0) {
            throw new ShapeException("there cannot be " + samples + " samples");
        }
        int[] shape = LayerOps.get().batchShape(net, layer);
        shape[0] = samples;
        return shape;
    }

    private void install(NativeBlob newData, int samples) {
        NativeBlob newLabels = NativeBlob.create(new int[] {samples});
        LayerOps.get().reset(net, layer, newData, newLabels, samples);
        close();
        data = newData;
        labels = newLabels;
        count = samples;
    }

    synchronized void close() {
        if (data != null) {
            data.close();
            labels.close();
        }
    }

    synchronized void prepare(long passes) {
        if (lentData == null || passes == 0) {
            return;
        }
        int first = LayerOps.get().nextSample(net, layer);
        int samples = (int) Math.min(count, Math.min(count, passes) * LayerOps.get().batchShape(net, layer)[0]);
        int beforeTheEnd = Math.min(samples, count - first);
        fetch(first, beforeTheEnd);
        fetch(0, samples - beforeTheEnd);
    }

    private void fetch(int first, int samples) {
        if (samples > 0) {
            int sampleSize = data.count() / count;
            Mirror.copy(lentData, first * sampleSize, samples * sampleSize, data);
            Mirror.copy(lentLabels, first, samples, labels);
        }
    }
}
