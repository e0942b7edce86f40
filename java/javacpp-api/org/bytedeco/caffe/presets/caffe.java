package org.bytedeco.caffe.presets;

import org.bytedeco.javacpp.FunctionPointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.annotation.Platform;
import org.bytedeco.javacpp.annotation.Properties;
import org.ferrocaffe.javacpp.internal.JavaCppVersions;

/** What JavaCPP's {@code Loader} reads. There is no library for it to load. */
@Properties(@Platform(library = JavaCppVersions.LIBRARY))
public class caffe {
    static {
        JavaCppVersions.prepare();
    }

    /** A solver's action function. A subclass overrides {@link #call()}. */
    public static class ActionCallback extends FunctionPointer {
        private final ActionCallback source;

        public ActionCallback(Pointer p) {
            source = (ActionCallback) p;
        }

        protected ActionCallback() {
            this(null);
        }

        /** Returns {@code NONE}, {@code STOP} or {@code SNAPSHOT}. */
        public int call() {
            if (source == null) {
                throw new IllegalStateException("the ActionCallback does not override call()");
            }
            return source.call();
        }
    }
}
