package org.ferrocaffe.internal;

/** Questions about GPUs, and blobs' addresses on the one that the calling thread has chosen. */
public final class DeviceOps {
    private static final DeviceOps INSTANCE = new DeviceOps();

    private DeviceOps() {}

    public static DeviceOps get() {
        Engine.get();
        return INSTANCE;
    }

    /** 0 if none is usable. */
    public native int gpuCount();

    /** The lines of {@code device_query}. */
    public native String[] properties();

    /** In GPU mode, waits for queued work. */
    public native void finish();

    /** Brings the values to the GPU. Their memory there stays allocated while the result lives. */
    public Resource view(NativeBlob blob, boolean diff, boolean write) {
        return new Resource(newView(blob, diff, write));
    }

    public native long address(Resource view);

    private native long newView(NativeBlob blob, boolean diff, boolean write);
}
