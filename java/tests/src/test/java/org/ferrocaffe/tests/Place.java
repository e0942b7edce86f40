package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assumptions.abort;

import org.ferrocaffe.Device;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.Options;
import org.ferrocaffe.Precision;

/** Where a test runs. */
enum Place {
    CPU, GPU;

    /** Skips the test if the device is missing, unless a GPU is required. */
    Device device() {
        Device device = this == GPU ? Device.gpu(0) : Device.cpu();
        try {
            device.describe();
        } catch (DeviceException e) {
            assertNotEquals("1", System.getenv("FERROCAFFE_REQUIRE_GPU"), e.getMessage());
            abort(e.getMessage());
        }
        return device;
    }

    Options options() {
        return Options.defaults().withDevice(device()).withPrecision(Precision.FP32);
    }
}
