package org.ferrocaffe;

/** A fault in Ferrocaffe itself. */
public final class InternalException extends FerrocaffeException {
    private static final long serialVersionUID = 1L;

    /** Creates an exception whose message names the cause. */
    public InternalException(String message) {
        super(message);
    }
}
