package org.ferrocaffe.internal;

/** Where and how a new net, solver or model runs. The library reads the fields. */
public final class NativeOptions {
    private static final int ANY_DEVICE = -2;

    public static final NativeOptions CPU = new NativeOptions(Engine.CPU, 0, null);
    /** The net runs wherever the calling thread's mode says, on every pass. */
    public static final NativeOptions FOLLOW_THREAD = new NativeOptions(ANY_DEVICE, 0, null);

    private final int device;
    private final int threads;
    private final String precision;

    /**
     * The device is a GPU's index or {@link Engine#CPU}. On the CPU the net gets so many threads of its own, or with 0
     * the shared pool. A null precision is left to the settings.
     */
    public NativeOptions(int device, int threads, String precision) {
        this.device = device;
        this.threads = device == Engine.CPU ? threads : 0;
        this.precision = precision;
    }

    @Override
    public String toString() {
        return device + " " + threads + " " + precision;
    }
}
