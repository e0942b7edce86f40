package org.ferrocaffe.internal;

/** Datums, their transformation, and databases. Messages cross as wire bytes. */
public final class DataOps {
    private static final DataOps INSTANCE = new DataOps();

    private DataOps() {}

    public static DataOps get() {
        Engine.get();
        return INSTANCE;
    }

    /** The size counts only if both numbers are positive; an empty encoding gives raw pixels. */
    public native byte[] readImage(String path, int label, int height, int width, boolean color, String encoding);

    public native byte[] readFile(String path, int label);

    public native byte[] decodeDatum(byte[] datum, boolean keepColors, boolean color);

    public Resource transformer(byte[] param, int phase) {
        return new Resource(newTransformer(param, phase));
    }

    public native void reseed(Resource transformer);

    public native void transformDatum(Resource transformer, byte[] datum, NativeBlob blob, int sample);

    /** The channels, height and width of a datum once it is transformed. */
    public native int[] transformedShape(Resource transformer, byte[] datum);

    public native void transformBlob(Resource transformer, NativeBlob input, NativeBlob output);

    /** It stands on the first record. */
    public Resource cursor(String path) {
        return new Resource(newCursor(path));
    }

    /** One of so many runs of an LMDB's records, for {@link #nextSample}. */
    public Resource part(String path, int part, int parts) {
        return new Resource(newPart(path, part, parts));
    }

    /**
     * The next Datum, or no bytes after the last. Six little-endian ints come first: the form (0 raw bytes, 1 floats,
     * 2 an image file), the label, the channels, height and width, and the key's length. The key and values follow.
     */
    public native byte[] nextSample(Resource part);

    /** The channels, height and width of a database's first sample; nothing if it has none that can be decoded. */
    public native int[] firstShape(String path);

    public native void advance(Resource cursor, boolean rewind);

    public native boolean hasRecord(Resource cursor);

    /** The key, or else the value. */
    public native byte[] record(Resource cursor, boolean key);

    public Resource writer(String path, String backend, boolean create) {
        return new Resource(newWriter(path, backend, create));
    }

    public native void stage(Resource writer, byte[] key, byte[] value);

    /** Commits the staged records, or drops them. */
    public native void endStaging(Resource writer, boolean commit);

    private native long newTransformer(byte[] param, int phase);

    private native long newCursor(String path);

    private native long newPart(String path, int part, int parts);

    private native long newWriter(String path, String backend, boolean create);
}
