package org.ferrocaffe;

/** A shape does not fit where it is used. */
public final class ShapeException extends FerrocaffeException {
    private static final long serialVersionUID = 1L;

    /** Creates an exception whose message names the cause. */
    public ShapeException(String message) {
        super(message);
    }
}
