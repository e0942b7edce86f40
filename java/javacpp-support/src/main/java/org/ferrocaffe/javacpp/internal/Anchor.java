package org.ferrocaffe.javacpp.internal;

import java.lang.reflect.Field;
import java.lang.reflect.Method;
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
        } catch (OutOfMemoryError | UnsatisfiedLinkError e) {
            // JavaCPP's limit on the size of the process, which old versions need a native library even to check.
            // The deallocator is set all the same.
            Engine.LOG.log(Level.FINE, "JavaCPP's check of its memory limit failed", e);
        }
        // Takes it off JavaCPP's list, which may outlive this class loader. The deallocator stays set.
        super.deallocate(false);
    }

    /** Makes the anchor now, while the process is small: over its limit JavaCPP first waits for a second. */
    static Anchor prepare() {
        return INSTANCE;
    }

    /** Gives any pointer other memory, as JavaCPP's native code does for a string that outgrows its argument. */
    static void repoint(Pointer pointer, Pointer memory) {
        Object[] kept = {memory};
        try {
            Method keep = Pointer.class.getDeclaredMethod("deallocator", Deallocator.class);
            keep.setAccessible(true);
            keep.invoke(pointer, (Deallocator) () -> kept[0] = null);
            Field address = Pointer.class.getDeclaredField("address");
            address.setAccessible(true);
            address.setLong(pointer, memory.address());
        } catch (ReflectiveOperationException | RuntimeException e) {
            throw new IllegalArgumentException(
                "the pointer cannot grow here; give one with room for " + memory.limit() + " bytes", e);
        }
        pointer.position(0).capacity(memory.capacity()).limit(memory.limit());
    }

    @Override
    public int sizeof() {
        return 1;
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
