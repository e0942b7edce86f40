package org.ferrocaffe.internal;

/**
 * Watches and steers a solver. The library calls it on the solver's thread, where it may use the solver and its nets.
 * Whatever it throws ends the run and reaches the solver's caller unchanged.
 */
public interface SolverObserver {
    int CONTINUE = 0;
    int SNAPSHOT = 1;
    int STOP = 2;

    /** Before each iteration's passes. */
    default void onStart() {}

    /** Between two passes of one iteration, so that each can have inputs of its own. */
    default void onNextPass() {}

    /** Asked once for each run: whether {@link #onGradientsReady()} takes the place of the fused update. */
    default boolean interceptsUpdate() {
        return false;
    }

    /** Asked once for each run: the report that is to show it, or null. */
    default Resource report() {
        return null;
    }

    /** After the passes. Nothing is updated unless this calls {@link NativeSolver#applyUpdate()}. */
    default void onGradientsReady() {}

    /** After each iteration; {@code iteration} is the number done. */
    default void onIteration(int iteration, float loss, float smoothedLoss, float learningRate) {}

    /** The averaged outputs of a test net: {@code values} holds {@code counts[i]} for each name in turn. */
    default void onTest(int iteration, int net, float loss, String[] names, int[] counts, float[] values) {}

    /** Asked after each iteration and before each test pass. */
    default int requestedAction() {
        return CONTINUE;
    }
}
