package org.ferrocaffe.internal;

/** The finer points of a net's structure. */
public final class NetOps {
    private static final NetOps INSTANCE = new NetOps();

    private NetOps() {}

    public static NetOps get() {
        Engine.get();
        return INSTANCE;
    }

    public native void saveHdf5(NativeNet net, String path, boolean withDiff);

    /** Loops inside the library: the benchmarks' measure of a pass without the cost of calling from Java. */
    public native void forwardRepeatedly(NativeNet net, int passes);

    public native void setDebugInfo(NativeNet net, boolean enabled);

    /** The library refers to the hook weakly, so it must live with the net. */
    public native void setLayerHook(NativeNet net, LayerHook hook);

    public native float lossWeight(NativeNet net, int blob);

    /** Where {@link NativeNet#params()} has the parameters that a solver updates. */
    public native int[] learnableIndices(NativeNet net);

    /** A learnable parameter's {@code decay_mult}, or else its {@code lr_mult}. */
    public native float multiplier(NativeNet net, int learnable, boolean decay);
}
