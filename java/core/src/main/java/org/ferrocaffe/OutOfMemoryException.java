package org.ferrocaffe;

/** Host or GPU memory ran out. A smaller job can still run. */
public final class OutOfMemoryException extends FerrocaffeException {
    private static final long serialVersionUID = 1L;

    /** Creates an exception whose message names the cause. */
    public OutOfMemoryException(String message) {
        super(message);
    }
}
