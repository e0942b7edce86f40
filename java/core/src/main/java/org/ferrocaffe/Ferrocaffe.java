package org.ferrocaffe;

import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.Services;

/** What concerns the library as a whole. */
public final class Ferrocaffe {
    private Ferrocaffe() {}

    /** Returns the version of the release, such as {@code 0.1.0}. */
    public static String version() {
        return Engine.classesVersion();
    }

    /** Returns the bytes of host memory that all nets hold now. They are outside the Java heap. */
    public static long liveHostBytes() {
        return Services.get().liveHostBytes();
    }

    /** Returns the bytes of GPU memory that all nets hold now, on all GPUs together. */
    public static long liveDeviceBytes() {
        return Services.get().liveDeviceBytes();
    }

    /** Seeds the calling thread's random numbers, which fillers, Dropout and the data layers draw from. */
    public static void setRandomSeed(long seed) {
        Engine.get().setRandomSeed(seed);
    }
}
