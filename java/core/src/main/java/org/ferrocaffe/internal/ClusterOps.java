package org.ferrocaffe.internal;

import java.nio.ByteBuffer;

/** Solvers that are one worker among many. In a group, every iteration averages gradients with the others. */
public final class ClusterOps {
    private static final ClusterOps INSTANCE = new ClusterOps();

    private ClusterOps() {}

    /** Reaches the other workers without NCCL. */
    public interface Averager {
        /** Replaces the floats, in the native byte order, by their means. The buffer must not be kept. */
        void average(ByteBuffer values);
    }

    public static ClusterOps get() {
        Engine.get();
        return INSTANCE;
    }

    /** Sets the iteration, and with it the learning rate, and seeds the random layers. */
    public native void seek(NativeSolver solver, int iteration, long seed);

    /** The GPUs of other back ends exchange their gradients through the host. */
    public native boolean gpusUseNccl();

    /** This process listens for the ranks of a new NCCL group. */
    public native byte[] newGroupId();

    /** For so many ranks of a group as are in this process. Through it another thread can end their waiting. */
    public Resource barrier(int size) {
        return new Resource(newBarrier(size));
    }

    public native void abort(Resource barrier, String cause);

    /** Returns when all have joined. No wait for them, now or later, is longer than {@code seconds}. */
    public native void join(NativeSolver solver, byte[] id, int rank, int size, int seconds, Resource barrier);

    public native void joinOnHost(NativeSolver solver, Averager averager);

    public native void leave(NativeSolver solver);

    private native long newBarrier(int size);
}
