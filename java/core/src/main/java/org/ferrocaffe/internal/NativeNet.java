package org.ferrocaffe.internal;

import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Supplier;

/** The engine's net. Its lists of blobs are fetched once, and close with it. */
public final class NativeNet extends Handle {
    private final Map<String, List<NativeBlob>> blobLists = new ConcurrentHashMap<>();
    private volatile List<String> blobNames;

    NativeNet(long id, Handle owner) {
        super(id, owner);
    }

    public static NativeNet create(byte[] definition, NativeOptions options) {
        return create(definition, options, 0, 1);
    }

    /** In training, its data layers read one in every {@code ranks} samples, from number {@code rank} on. */
    public static NativeNet create(byte[] definition, NativeOptions options, int rank, int ranks) {
        Engine engine = Engine.get();
        Reclaimer.relievePressure();
        return new NativeNet(engine.newNet(definition, options, rank, ranks), null);
    }

    // Passes.

    public native float forward();

    public native void backward();

    public native float forwardBackward();

    /** Both ends are included, as in Caffe. */
    public native float forwardRange(int first, int last);

    public native void backwardRange(int last, int first);

    /** Copies blobs into the inputs by position and runs the passes, with no other thread's call in between. */
    public native float feedAndRun(NativeBlob[] inputs, boolean backward);

    public native void reshape();

    // Weights.

    public native void clearParamDiffs();

    public native void update();

    public native void loadWeights(String path);

    public native void loadWeightsFrom(byte[] caffemodel);

    public native void shareWeightsWith(NativeNet other);

    public native byte[] toProto(boolean withDiff);

    public native void save(String path);

    // Structure.

    public native String name();

    public native int phase();

    public native int device();

    /** The name of a constant of {@code Precision}. */
    public native String precision();

    public native int[] inputIndices();

    public native int[] outputIndices();

    public native int layerCount();

    public native String[] layerNames();

    public native String layerType(int layer);

    public native byte[] layerDefinition(int layer);

    public List<String> blobNames() {
        checkOpen();
        if (blobNames == null) {
            blobNames = Collections.unmodifiableList(Arrays.asList(fetchBlobNames()));
        }
        return blobNames;
    }

    public List<NativeBlob> blobs() {
        return blobList("blobs", this::fetchBlobs);
    }

    public List<NativeBlob> params() {
        return blobList("params", this::fetchParams);
    }

    public List<NativeBlob> layerParams(int layer) {
        int[] range = paramRange(layer);
        return params().subList(range[0], range[1]);
    }

    private List<NativeBlob> blobList(String key, Supplier<long[]> fetch) {
        checkOpen();
        return cached(blobLists, key, () -> adopt(fetch.get(), id -> new NativeBlob(id, this)));
    }

    private native String[] fetchBlobNames();

    private native long[] fetchBlobs();

    private native long[] fetchParams();

    /** Where a layer's parameters start and end among the net's. Each has one handle, whoever asks for it. */
    private native int[] paramRange(int layer);
}
