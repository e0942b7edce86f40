package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.javacpp.internal.Proxy;

/** The calling thread's mode, device and random state. A thread that never chose has the process's latest choice. */
public class Caffe extends Proxy {
    public static final int CPU = 0;
    public static final int GPU = 1;

    public Caffe(Pointer p) {
        super(p, Engine.class);
    }

    public static Caffe Get() {
        return new Caffe(proxyTo(Engine.get()));
    }

    public static int mode() {
        return Engine.get().device() == Engine.CPU ? CPU : GPU;
    }

    /** Moves the thread's later passes, of every net. Throws, and says why, if no GPU is usable. */
    public static void set_mode(int mode) {
        if (mode != CPU && mode != GPU) {
            throw new IllegalArgumentException("the mode must be Caffe.CPU or Caffe.GPU, not " + mode);
        }
        Engine.get().setGpuMode(mode == GPU);
    }

    public static void SetDevice(int deviceId) {
        Engine.get().setDevice(deviceId);
    }

    public static void set_random_seed(int seed) {
        Engine.get().setRandomSeed(Integer.toUnsignedLong(seed));
    }
}
