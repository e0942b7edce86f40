package org.ferrocaffe;

/**
 * Follows a {@link Solver}. It is called on the thread of the run, and may use the solver and its nets.
 * Whatever it throws ends the run and reaches the caller unchanged; the solver stays usable.
 */
public interface TrainingListener {
    /**
     * Called before each iteration: the place to write a batch into the net's inputs.
     *
     * @param iteration the number of iterations done so far
     */
    default void beforeIteration(int iteration) {}

    /** Called after each iteration's update. */
    default void afterIteration(Progress progress) {}

    /** Called after each test net has run. */
    default void afterTest(TestResult result) {}
}
