package org.ferrocaffe;

/** One finished iteration of training. */
public final class Progress {
    private final int iteration;
    private final float loss;
    private final float smoothedLoss;
    private final float learningRate;

    Progress(int iteration, float loss, float smoothedLoss, float learningRate) {
        this.iteration = iteration;
        this.loss = loss;
        this.smoothedLoss = smoothedLoss;
        this.learningRate = learningRate;
    }

    /** Returns the number of iterations done, this one included. */
    public int iteration() {
        return iteration;
    }

    /** Returns this iteration's loss. */
    public float loss() {
        return loss;
    }

    /** Returns the mean of the last {@code average_loss} losses. */
    public float smoothedLoss() {
        return smoothedLoss;
    }

    /** Returns the learning rate of this iteration's update. */
    public float learningRate() {
        return learningRate;
    }

    @Override
    public String toString() {
        return "iteration " + iteration + ": loss " + loss + ", learning rate " + learningRate;
    }
}
