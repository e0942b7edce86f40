package org.ferrocaffe;

/** The base of Ferrocaffe's own exceptions. The process and every other net carry on after one. */
public class FerrocaffeException extends RuntimeException {
    private static final long serialVersionUID = 1L;

    /** Creates an exception whose message names the cause. */
    public FerrocaffeException(String message) {
        super(message);
    }
}
