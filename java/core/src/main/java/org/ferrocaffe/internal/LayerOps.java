package org.ferrocaffe.internal;

/** One layer, alone. */
public final class LayerOps {
    private static final LayerOps INSTANCE = new LayerOps();

    private LayerOps() {}

    public static LayerOps get() {
        Engine.get();
        return INSTANCE;
    }

    public native String[] types();

    /** Throws unless the type of a LayerParameter is known. */
    public native void checkType(byte[] layer);

    /** Whether a layer's include and exclude rules admit a NetState. */
    public native boolean isInState(byte[] layer, byte[] state);

    /** Sets up a layer on these blobs, as the last of a net that follows the thread's mode. */
    public NativeNet netAround(byte[] layer, NativeBlob[] bottoms, NativeBlob[] tops, int rank, int ranks) {
        Reclaimer.relievePressure();
        return new NativeNet(newNetAround(layer, bottoms, tops, rank, ranks), null);
    }

    private native long newNetAround(byte[] layer, NativeBlob[] bottoms, NativeBlob[] tops, int rank, int ranks);

    public native boolean needsBackward(NativeNet net, int layer);

    /** For each of its parameters, the position among the net's learnable ones. */
    public native int[] learnableIndices(NativeNet net, int layer);

    public native int[] bottomIndices(NativeNet net, int layer);

    public native int[] topIndices(NativeNet net, int layer);

    public native boolean bottomNeedsDiff(NativeNet net, int layer, int bottom);

    public native boolean paramNeedsDiff(NativeNet net, int layer, int param);

    public native void setParamNeedsDiff(NativeNet net, int layer, int param, boolean needed);

    public native float lossWeight(NativeNet net, int layer, int top);

    // Passes. Blobs other than the layer's own are copied in and out, and the layer's own keep their contents.

    public native void reshape(NativeNet net, int layer, NativeBlob[] bottoms, NativeBlob[] tops);

    public native float forward(NativeNet net, int layer, NativeBlob[] bottoms, NativeBlob[] tops);

    public native void backward(NativeNet net, int layer, NativeBlob[] bottoms, NativeBlob[] tops);

    // MemoryData.

    /** Batch size, channels, height and width. */
    public native int[] batchShape(NativeNet net, int layer);

    public native void setBatchSize(NativeNet net, int layer, int batchSize);

    public native int nextSample(NativeNet net, int layer);

    /** The layer shares the blobs' memory. */
    public native void reset(NativeNet net, int layer, NativeBlob data, NativeBlob labels, int count);
}
