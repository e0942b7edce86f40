package org.ferrocaffe.internal;

/** A blob's arithmetic, sharing and message form. */
public final class BlobOps {
    private static final BlobOps INSTANCE = new BlobOps();

    private BlobOps() {}

    public static BlobOps get() {
        Engine.get();
        return INSTANCE;
    }

    /** Of the squares, or else of the absolute values. */
    public native float sum(NativeBlob blob, boolean diff, boolean squares);

    public native void scale(NativeBlob blob, boolean diff, float factor);

    /** Subtracts the diff from the data. */
    public native void update(NativeBlob blob);

    public native void share(NativeBlob blob, NativeBlob owner, boolean diff);

    /** Takes a FillerParameter. */
    public native void fill(NativeBlob blob, byte[] filler);

    /** From the calling thread's random state, as the fillers' numbers are. */
    public native long randomBits();

    public native byte[] toProto(NativeBlob blob, boolean withDiff);

    public native void fromProto(NativeBlob blob, byte[] message, boolean reshape);
}
