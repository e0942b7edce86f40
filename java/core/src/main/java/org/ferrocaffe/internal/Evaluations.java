package org.ferrocaffe.internal;

/**
 * Evaluating, fine-tuning, and the report of a solver. An evaluation is an {@code Object[]} of its numbers and its
 * texts. {@code check} runs after each photo, and throws to end the call.
 */
public final class Evaluations {
    private static final Evaluations INSTANCE = new Evaluations();

    private Evaluations() {}

    public static Evaluations get() {
        Engine.get();
        return INSTANCE;
    }

    public native Object[] ofClassifier(NativeImageModel classifier, String data, int topK, Runnable check);

    public native Object[] ofDetector(NativeImageModel detector, String folder, Runnable check);

    /**
     * The paths are the definition, the weights, the photos and the new folder. What is 0, or for the share negative,
     * is left to the library. Without photos for validation, both parts of the result are empty.
     */
    public native Object[] fineTune(String[] paths, NativePreprocessor steps, String output, NativeOptions options,
        int epochs, int batchSize, float rateFactor, double share, boolean mirror, boolean freeze, int seed,
        SolverObserver observer);

    /** It shows the runs whose observers return it. */
    public Resource startReport(NativeSolver solver, String page) {
        return new Resource(newReport(solver, page));
    }

    private native long newReport(NativeSolver solver, String page);
}
