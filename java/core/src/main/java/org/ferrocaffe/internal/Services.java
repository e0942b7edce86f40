package org.ferrocaffe.internal;

import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;

/** The native functions that only {@code org.ferrocaffe} needs. Having the instance proves the library is loaded. */
public final class Services {
    private static final Services INSTANCE = new Services();

    /** The library refers to them weakly. */
    private final List<JavaLayer.Factory> factories = new CopyOnWriteArrayList<>();

    private Services() {}

    public static Services get() {
        Engine.get();
        return INSTANCE;
    }

    public native long liveHostBytes();

    public native long liveDeviceBytes();

    public void registerLayer(String type, JavaLayer.Factory factory) {
        addLayerType(type, factory);
        factories.add(factory);
    }

    private native void addLayerType(String type, JavaLayer.Factory factory);

    // Nets and solvers. A source names bytes in messages.

    public native byte[] parseNet(byte[] text, String source);

    /** A net whose large parameters start as zeros, which take neither time nor memory. */
    public native byte[] withoutFillers(byte[] net);

    /** Returns the layers that got no weights. */
    public native String[] loadWeights(NativeNet net, String path);

    public native String[] loadWeightsFrom(NativeNet net, byte[] caffemodel, String source);

    native long loadModel(byte[] definition, String path, NativeOptions options);

    native long loadModelFrom(byte[] definition, byte[] caffemodel, String source, NativeOptions options);

    /** Returns the path of the solverstate file. */
    public native String snapshot(NativeSolver solver);

    /** Reads a binaryproto or a NumPy file. */
    public NativeBlob readBlob(String path) {
        return new NativeBlob(readBlobFile(path), null);
    }

    private native long readBlobFile(String path);

    // The doctor and the cache.

    /** Returns the report as text, as JSON, and then each problem. */
    public native String[] examine(
        String[] probeCommand, String origin, boolean requireGpu, boolean full, long seed, long timeoutMillis);

    /** Tells the {@code doctor} command how to start its probe. */
    native void installProbe(String[] probeCommand, String origin);

    /** Returns the folder, the entries and the bytes, or nothing if there is no cache. */
    public native String[] cacheInfo();

    public native long clearCache();

    // Commands.

    native int runCommand(String[] words);

    /** Does what SIGINT does to the binary. Returns whether the command listens. */
    native boolean interruptCommand();
}
