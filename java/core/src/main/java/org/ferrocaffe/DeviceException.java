package org.ferrocaffe;

/** The device that was asked for is unusable, or has failed. */
public final class DeviceException extends FerrocaffeException {
    private static final long serialVersionUID = 1L;

    /** Creates an exception whose message names the cause. */
    public DeviceException(String message) {
        super(message);
    }
}
