package org.ferrocaffe;

import java.util.Objects;

/** How a net or solver runs. Immutable: each {@code with} method returns a changed copy. */
public final class Options {
    private static final Options DEFAULTS = new Options(Device.cpu(), null);

    private final Device device;
    private final Precision precision;

    private Options(Device device, Precision precision) {
        this.device = device;
        this.precision = precision;
    }

    /** Returns the CPU, at the precision that the {@code ferrocaffe.precision} setting or the device chooses. */
    public static Options defaults() {
        return DEFAULTS;
    }

    /** Chooses the device, which a net keeps for life. */
    public Options withDevice(Device newDevice) {
        return new Options(Objects.requireNonNull(newDevice, "device"), precision);
    }

    /** Chooses the precision. */
    public Options withPrecision(Precision newPrecision) {
        return new Options(device, Objects.requireNonNull(newPrecision, "precision"));
    }

    int deviceCode() {
        return device.code();
    }

    String precisionName() {
        return precision == null ? null : precision.name();
    }
}
