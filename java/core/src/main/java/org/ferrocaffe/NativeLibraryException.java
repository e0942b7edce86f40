package org.ferrocaffe;

/** The native library cannot be loaded on this system. */
public final class NativeLibraryException extends FerrocaffeException {
    private static final long serialVersionUID = 1L;

    /** Creates an exception whose message names the cause. */
    public NativeLibraryException(String message) {
        super(message);
    }
}
