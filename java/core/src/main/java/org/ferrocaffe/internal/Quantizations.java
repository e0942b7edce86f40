package org.ferrocaffe.internal;

/** Writes a model's weights in int8. */
public final class Quantizations {
    private static final Quantizations INSTANCE = new Quantizations();

    private Quantizations() {}

    public static Quantizations get() {
        Engine.get();
        return INSTANCE;
    }

    /**
     * Returns the report's numbers and its texts. An {@code images} of 0 and a negative {@code maxError} are left to
     * the library. {@code check} runs after each photo, and throws to end the call.
     */
    public native Object[] quantize(NativeModel model, NativePreprocessor steps, String data, String file, int images,
        double maxError, String[] keep, Runnable check);
}
