package org.ferrocaffe.internal;

import java.lang.reflect.Method;

/** Keeps the mode, device and random state of virtual threads. The library keeps those of the system's threads. */
final class VirtualThreads {
    private static final int WORDS = 5;

    /** The values are of no class of ours, which a long-lived thread would keep from being unloaded. */
    private static final ThreadLocal<long[]> STATE = ThreadLocal.withInitial(() -> new long[WORDS]);
    /** Null before Java 19. */
    private static final Method IS_VIRTUAL = findIsVirtual();

    private VirtualThreads() {}

    private static Method findIsVirtual() {
        try {
            return Thread.class.getMethod("isVirtual");
        } catch (NoSuchMethodException e) {
            return null;
        }
    }

    /** The calling thread's state, for the library to read and write; null unless the thread is virtual. */
    static long[] state() {
        try {
            return IS_VIRTUAL != null && (Boolean) IS_VIRTUAL.invoke(Thread.currentThread()) ? STATE.get() : null;
        } catch (ReflectiveOperationException e) {
            throw new IllegalStateException("cannot tell whether the thread is virtual", e);
        }
    }
}
