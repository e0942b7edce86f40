package org.ferrocaffe.internal;

/** Rewrites of definitions, for nets whose samples come from the caller. Messages cross as wire bytes. */
public final class DefinitionOps {
    private static final DefinitionOps INSTANCE = new DefinitionOps();

    private DefinitionOps() {}

    public static DefinitionOps get() {
        Engine.get();
        return INSTANCE;
    }

    public native byte[] parseSolver(byte[] text, String source);

    /** A solver's field, or its default. {@code train_net} also stands for {@code net}. */
    public native String setting(byte[] solver, String name);

    /** The training net, or the first test net, that stands inside a solver; else no bytes. */
    public native byte[] inlineNet(byte[] solver, boolean test);

    /**
     * The layers of one phase under the solver's state, with Input in place of MemoryData, and of the phase's
     * {@link #imageLayer} if the channels, height and width of its samples are given. Other data layers are refused.
     */
    public native byte[] fedNet(byte[] net, byte[] solver, boolean test, int[] sample);

    /** Every input of a {@link #fedNet} gets this first axis. */
    public native byte[] withBatchSize(byte[] net, int batch);

    /** The first input of a {@link #fedNet} gets this size. */
    public native byte[] withImageSize(byte[] net, int height, int width);

    /** What a pass of the net's phase takes on the CPU, beyond the parameters. Nothing is computed. */
    public native long workingBytes(byte[] net);

    /** The phase's Data or ImageData layer if it has exactly one, and else null. */
    public native ImageLayer imageLayer(byte[] net, byte[] solver, boolean test);

    /** A solver around that net which neither logs, tests nor writes unless it is asked to. */
    public native byte[] workerSolver(byte[] solver, byte[] net, String snapshotPrefix);

    /** What a net's outputs would be without its losses and accuracies. */
    public native String[] predictions(byte[] net);

    /** Only the layers and inputs that these blobs depend on. */
    public native byte[] prune(byte[] net, String[] blobs);
}
