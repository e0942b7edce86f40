package org.ferrocaffe;

/** A file is missing, cannot be read or written, or is not what it should be. */
public final class FileException extends FerrocaffeException {
    private static final long serialVersionUID = 1L;

    /** Creates an exception whose message names the cause. */
    public FileException(String message) {
        super(message);
    }
}
