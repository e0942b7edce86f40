package org.ferrocaffe.javacpp.internal;

import org.bytedeco.javacpp.Pointer;

/**
 * Ends JavaCPP's deallocator thread once the class loader that holds javacpp.jar is closed. The thread would keep that
 * loader, and with it our library and every net, through all later deployments of a web application.
 */
final class DeallocatorThread {
    /** Nothing announces that a class loader is closed. */
    private static final long POLL_MILLIS = 2000;

    private DeallocatorThread() {}

    static void endWithClassLoader() {
        ClassLoader loader = Pointer.class.getClassLoader();
        // A container's own JavaCPP outlives us, and the class path is never closed.
        if (loader == DeallocatorThread.class.getClassLoader() && loader != ClassLoader.getSystemClassLoader()
                && isOpen() && JavaCppVersions.canEndDeallocatorThread()) {
            Thread watcher = new Thread(DeallocatorThread::watch, "ferrocaffe-javacpp");
            watcher.setDaemon(true);
            watcher.start();
        }
    }

    private static void watch() {
        try {
            while (isOpen()) {
                Thread.sleep(POLL_MILLIS);
            }
            JavaCppVersions.endDeallocatorThread();
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
    }

    private static boolean isOpen() {
        try {
            return Pointer.class.getResource("Pointer.class") != null;
        } catch (IllegalStateException e) {
            // Tomcat's answer for an application that has stopped.
            return false;
        }
    }
}
