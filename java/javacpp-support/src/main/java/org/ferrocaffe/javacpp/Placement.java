package org.ferrocaffe.javacpp;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.Device;
import org.ferrocaffe.Precision;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Tells where a {@code FloatNet} of either JavaCPP layout runs, which the original API cannot. */
public final class Placement {
    private Placement() {}

    /** Returns the device that runs the passes that the calling thread starts. */
    public static Device device(Pointer net) {
        int code = Proxy.targetOf(net, NativeNet.class).device();
        return code == Engine.CPU ? Device.cpu() : Device.gpu(code);
    }

    /** Returns the precision of those passes. */
    public static Precision precision(Pointer net) {
        return Precision.valueOf(Proxy.targetOf(net, NativeNet.class).precision());
    }
}
