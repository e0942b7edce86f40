package org.ferrocaffe.javacpp.internal;

import java.util.logging.Level;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;

/**
 * The one pointer with a deallocator, from which every view is cast.
 *
 * <p>JavaCPP's cast constructors keep their source alive only if it has a deallocator. Registering one for each view
 * would take a global lock and could throw; a cast of the anchor gets one for nothing. So a plain pointer cast from a
 * view keeps the view, and its memory, alive.
 */
final class Anchor extends Pointer {
    static final Anchor INSTANCE = new Anchor();

    private Anchor() {
        try {
            deallocator(() -> {});
        } catch (OutOfMemoryError e) {
            // JavaCPP's limit on the size of the process. The deallocator is set all the same.
            Engine.LOG.log(Level.FINE, "JavaCPP's memory limit is exceeded", e);
        }
        // Takes it off JavaCPP's list, which may outlive this class loader. The deallocator stays set.
        super.deallocate(false);
    }

    /** Makes the anchor now, while the process is small: over its limit JavaCPP first waits for a second. */
    static Anchor prepare() {
        return INSTANCE;
    }

    @Override
    public void deallocate(boolean deallocate) {
        // It lives as long as the class.
    }

    @Override
    public boolean releaseReference() {
        return false;
    }
}
