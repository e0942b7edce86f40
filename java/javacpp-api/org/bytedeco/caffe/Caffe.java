package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.internal.DeviceOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.javacpp.internal.Proxy;

/** The calling thread's mode, device and random state. A thread that never chose has the process's latest choice. */
public class Caffe extends Proxy {
    public static final int CPU = 0;
    public static final int GPU = 1;

    private static final ThreadLocal<Integer> SOLVER_COUNT = ThreadLocal.withInitial(() -> 1);
    private static final ThreadLocal<Integer> SOLVER_RANK = ThreadLocal.withInitial(() -> 0);
    private static final ThreadLocal<Boolean> MAY_BE_ROOT = ThreadLocal.withInitial(() -> true);
    private static final ThreadLocal<Boolean> MULTIPROCESS = ThreadLocal.withInitial(() -> false);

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

    /** Logs the properties of the chosen GPU. */
    public static void DeviceQuery() {
        for (String line : DeviceOps.get().properties()) {
            Engine.LOG.info(line);
        }
    }

    /** Whether a GPU is usable. It does not choose it. */
    public static boolean CheckDevice(int deviceId) {
        if (deviceId < 0 || deviceId >= DeviceOps.get().gpuCount()) {
            return false;
        }
        try {
            Engine.get().describe(deviceId);
            return true;
        } catch (DeviceException e) {
            Engine.LOG.warning(e.getMessage());
            return false;
        }
    }

    public static int FindDevice() {
        return FindDevice(0);
    }

    /** Returns the first usable GPU from this one on, or -1. */
    public static int FindDevice(int startId) {
        for (int id = Math.max(0, startId); id < DeviceOps.get().gpuCount(); id++) {
            if (CheckDevice(id)) {
                return id;
            }
        }
        return -1;
    }

    public static int solver_count() {
        return SOLVER_COUNT.get();
    }

    /** The training nets that this thread builds from now on read every {@code count}th sample, from its rank on. */
    public static void set_solver_count(int count) {
        SOLVER_COUNT.set(count);
    }

    public static int solver_rank() {
        return SOLVER_RANK.get();
    }

    public static void set_solver_rank(int rank) {
        SOLVER_RANK.set(rank);
    }

    public static boolean root_solver() {
        return solver_rank() == 0 && MAY_BE_ROOT.get();
    }

    /** Only {@link #root_solver()} reads it. */
    public static void set_root_solver(boolean isRoot) {
        MAY_BE_ROOT.set(isRoot);
    }

    public static boolean multiprocess() {
        return MULTIPROCESS.get();
    }

    /** Only {@link #multiprocess()} reads it. */
    public static void set_multiprocess(boolean value) {
        MULTIPROCESS.set(value);
    }
}
