package org.ferrocaffe.internal;

import java.util.Arrays;

/** The engine's model: a TEST net's definition with its trained weights. */
public final class NativeModel extends Handle {
    private NativeModel(long id) {
        super(id, null);
    }

    public static NativeModel load(byte[] definition, String path, NativeOptions options) {
        Services services = Services.get();
        Reclaimer.relievePressure();
        return new NativeModel(services.loadModel(definition, path, options));
    }

    /** The source names the caffemodel in messages. */
    public static NativeModel load(byte[] definition, byte[] caffemodel, String source, NativeOptions options) {
        Services services = Services.get();
        Reclaimer.relievePressure();
        return new NativeModel(services.loadModelFrom(definition, caffemodel, source, options));
    }

    public native String[] inputNames();

    public native String[] outputNames();

    /** With 0 for each size that the definition leaves open. */
    public native int[] statedShape(int input);

    public native int[] shape(String blob);

    public native String[] layersWithoutWeights();

    public native int device();

    /** The name of a constant of {@code Precision}. */
    public native String precision();

    /** Whether {@link #fitTo} must come before any net or shape. */
    public native boolean needsShapes();

    /** Gives the inputs their first shapes. It does nothing if the model needs none. */
    public void fitTo(int[]... shapes) {
        fitToSizes(Arrays.stream(shapes).mapToInt(shape -> shape.length).toArray(),
            Arrays.stream(shapes).flatMapToInt(Arrays::stream).toArray());
    }

    /** A net that shares the weights. */
    public NativeNet newNet(NativeOptions options) {
        Reclaimer.relievePressure();
        return new NativeNet(buildNet(options), null);
    }

    /** The same model, to be closed separately. */
    public NativeModel duplicate() {
        return new NativeModel(newHandle());
    }

    private native void fitToSizes(int[] axisCounts, int[] sizes);

    private native long buildNet(NativeOptions options);

    private native long newHandle();
}
