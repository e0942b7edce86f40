package org.ferrocaffe;

import java.util.Objects;
import org.ferrocaffe.internal.NativeOptions;

/** How a net or solver runs. Immutable: each {@code with} method returns a changed copy. */
public final class Options {
    private static final int MAX_THREADS = 4096;
    private static final Options DEFAULTS = new Options(Device.cpu(), null, 0);

    private final Device device;
    private final Precision precision;
    /** 0 stands for the process's shared pool. */
    private final int threads;

    private Options(Device device, Precision precision, int threads) {
        this.device = device;
        this.precision = precision;
        this.threads = threads;
    }

    /** Returns the CPU, at the precision that the {@code ferrocaffe.precision} setting or the device chooses. */
    public static Options defaults() {
        return DEFAULTS;
    }

    /** Chooses the device, which a net keeps for life. */
    public Options withDevice(Device newDevice) {
        return new Options(Objects.requireNonNull(newDevice, "device"), precision, threads);
    }

    /** Chooses the precision. */
    public Options withPrecision(Precision newPrecision) {
        return new Options(device, Objects.requireNonNull(newPrecision, "precision"), threads);
    }

    /**
     * Gives each net on the CPU so many threads of its own, the caller included, instead of the process's shared pool.
     * A GPU ignores it.
     */
    public Options withThreads(int count) {
        if (count < 1 || count > MAX_THREADS) {
            throw new IllegalArgumentException(count + " threads; expected 1 to " + MAX_THREADS);
        }
        return new Options(device, precision, count);
    }

    NativeOptions toNative() {
        return new NativeOptions(device.code(), threads, precision == null ? null : precision.name());
    }
}
