package org.ferrocaffe.internal;

import java.util.List;

/** The library's model: a TEST net's definition with its trained weights. */
public final class NativeModel extends Handle {
    private NativeModel(long id) {
        super(id, null);
    }

    public static NativeModel load(byte[] definition, String path, NativeOptions options) {
        Services services = Services.get();
        Reclaimer.relievePressure();
        return new NativeModel(services.loadModel(definition, path, options));
    }

    /** The source names the caffemodel in messages. */
    public static NativeModel load(byte[] definition, byte[] caffemodel, String source, NativeOptions options) {
        Services services = Services.get();
        Reclaimer.relievePressure();
        return new NativeModel(services.loadModelFrom(definition, caffemodel, source, options));
    }

    public native String[] inputNames();

    public native String[] outputNames();

    /** With 0 for each size that the definition leaves open. */
    public native int[] statedShape(int input);

    public native int[] shape(String blob);

    public native String[] layersWithoutWeights();

    public native int device();

    /** The name of a constant of {@code Precision}. */
    public native String precision();

    public NativePredictor newPredictor(NativeOptions options) {
        Reclaimer.relievePressure();
        return new NativePredictor(buildPredictor(options));
    }

    /** With 0 workers the library chooses. Without {@code steps} the server takes no photos. */
    public NativeServer newServer(NativeOptions options, int workers, int maxBatch, long maxDelayNanos, int capacity,
            NativePreprocessor steps, List<String> labels, String output) {
        Reclaimer.relievePressure();
        NativePreprocessor[] anySteps = steps == null ? new NativePreprocessor[0] : new NativePreprocessor[] {steps};
        return new NativeServer(
            buildServer(options, workers, maxBatch, maxDelayNanos, capacity, anySteps, names(labels), output));
    }

    /** An output of null leaves the choice to the library. */
    public NativeImageModel newClassifier(
        NativeOptions options, NativePreprocessor steps, List<String> labels, String output) {
        Reclaimer.relievePressure();
        return new NativeImageModel(buildClassifier(options, steps, names(labels), output));
    }

    public NativeImageModel newDetector(
        NativeOptions options, NativePreprocessor steps, List<String> labels, String output) {
        Reclaimer.relievePressure();
        return new NativeImageModel(buildDetector(options, steps, names(labels), output));
    }

    private static String[] names(List<String> labels) {
        return labels.stream().map(label -> label == null ? "" : label).toArray(String[]::new);
    }

    private native long buildPredictor(NativeOptions options);

    private native long buildServer(NativeOptions options, int workers, int maxBatch, long maxDelayNanos, int capacity,
        NativePreprocessor[] steps, String[] labels, String output);

    private native long buildClassifier(
        NativeOptions options, NativePreprocessor steps, String[] labels, String output);

    private native long buildDetector(
        NativeOptions options, NativePreprocessor steps, String[] labels, String output);
}
