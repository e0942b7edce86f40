package org.ferrocaffe.javacpp.internal;

import java.lang.reflect.Field;
import java.util.Iterator;
import java.util.Map;
import java.util.logging.Level;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.ferrocaffe.internal.Engine;

/** What differs between JavaCPP 1.2 and the newest. All other classes use only what 1.2 has. */
public final class JavaCppVersions {
    /** The presets' library. Since 1.4.1 the '#' tells JavaCPP's Loader that there is nothing to load. */
    public static final String LIBRARY = "jnicaffe#";

    /** Since 1.4.2. */
    private static final boolean HAS_SCOPES = Pointer.class.getResource("PointerScope.class") != null;
    /** Since 1.5.2, a scope may take only some classes. */
    private static final boolean HAS_SELECTIVE_SCOPES = HAS_SCOPES && hasMethod(PointerScope.class, "forClasses");
    /** Since 1.5.3. Before, the native methods of its pointers were in the library of every preset. */
    private static final boolean HAS_OWN_LIBRARY = Pointer.class.getResource("presets/javacpp.class") != null;

    static {
        if (!HAS_OWN_LIBRARY) {
            markAsLoaded();
            loadOpenCv();
        }
    }

    private JavaCppVersions() {}

    /** Leaves JavaCPP as loading the preset would. */
    public static void prepare() {
        // The static initialiser does it, once.
    }

    private static boolean hasMethod(Class<?> type, String name) {
        try {
            type.getMethod(name);
            return true;
        } catch (NoSuchMethodException e) {
            return false;
        }
    }

    /** Loaders before 1.4.1 have no other way to load nothing. */
    @SuppressWarnings("unchecked")
    private static void markAsLoaded() {
        try {
            Field loaded = Loader.class.getDeclaredField("loadedLibraries");
            loaded.setAccessible(true);
            ((Map<String, String>) loaded.get(null)).put(LIBRARY, "jnicaffe");
        } catch (ReflectiveOperationException | RuntimeException e) {
            Engine.LOG.log(Level.FINE, "JavaCPP's Loader cannot be told that Caffe is loaded", e);
        }
    }

    /** The preset loaded it too. Its library lets a program allocate pointers. */
    private static void loadOpenCv() {
        for (String layout : new String[] {"javacpp", "opencv.global"}) {
            String name = "org.bytedeco." + layout + ".opencv_core";
            try {
                Loader.load(Class.forName(name, false, JavaCppVersions.class.getClassLoader()));
            } catch (ClassNotFoundException | LinkageError e) {
                Engine.LOG.log(Level.FINE, name + " cannot be loaded", e);
            }
        }
    }

    /** Attaches a new owner to the innermost scope that takes it. */
    static void joinScope(Pointer owner) {
        if (HAS_SELECTIVE_SCOPES) {
            Iterator<PointerScope> scopes = PointerScope.getScopeIterator();
            while (scopes != null && scopes.hasNext()) {
                PointerScope scope = scopes.next();
                if (takes(scope.forClasses(), owner)) {
                    scope.attach(owner);
                    return;
                }
            }
        } else if (HAS_SCOPES && PointerScope.getInnerScope() != null) {
            PointerScope.getInnerScope().attach(owner);
        }
    }

    private static boolean takes(Class<?>[] classes, Pointer owner) {
        if (classes == null || classes.length == 0) {
            return true;
        }
        for (Class<?> type : classes) {
            if (type != null && type.isInstance(owner)) {
                return true;
            }
        }
        return false;
    }

    /** Since 1.5.7. */
    static boolean canEndDeallocatorThread() {
        return hasMethod(Pointer.class, "interruptDeallocatorThread");
    }

    static void endDeallocatorThread() {
        Pointer.interruptDeallocatorThread();
    }
}
