package org.ferrocaffe;

import org.ferrocaffe.internal.DeviceOps;
import org.ferrocaffe.internal.Engine;

/** Where a net runs: the CPU or one GPU. */
public final class Device {
    private static final Device CPU = new Device(Engine.CPU);

    private final int code;

    private Device(int code) {
        this.code = code;
    }

    /** Returns the CPU. */
    public static Device cpu() {
        return CPU;
    }

    /** Returns the GPU with this index in CUDA or OpenCL. Whether it is usable shows on first use. */
    public static Device gpu(int index) {
        if (index < 0) {
            throw new IllegalArgumentException("a GPU's index cannot be negative: " + index);
        }
        return new Device(index);
    }

    /** Returns the number of GPUs that the driver shows, or 0 without one. {@link #describe()} tells what is amiss. */
    public static int gpuCount() {
        return DeviceOps.get().gpuCount();
    }

    static Device fromCode(int code) {
        return code == Engine.CPU ? CPU : gpu(code);
    }

    int code() {
        return code;
    }

    /** Tells whether this is a GPU. */
    public boolean isGpu() {
        return code != Engine.CPU;
    }

    /**
     * Opens the device and names its hardware.
     *
     * @throws DeviceException if it is unusable; the message says what is missing
     */
    public String describe() {
        return Engine.get().describe(code);
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Device && ((Device) other).code == code;
    }

    @Override
    public int hashCode() {
        return code;
    }

    @Override
    public String toString() {
        return isGpu() ? "GPU " + code : "CPU";
    }
}
