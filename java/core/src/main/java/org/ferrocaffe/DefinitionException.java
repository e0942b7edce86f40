package org.ferrocaffe;

/** A definition or another message is malformed, or asks for something unknown. */
public final class DefinitionException extends FerrocaffeException {
    private static final long serialVersionUID = 1L;

    /** Creates an exception whose message names the cause. */
    public DefinitionException(String message) {
        super(message);
    }
}
