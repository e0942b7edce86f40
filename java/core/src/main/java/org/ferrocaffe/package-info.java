/**
 * Trains and runs Caffe models on a GPU or the CPU.
 *
 * <p>Start with {@link org.ferrocaffe.Model} to predict, {@link org.ferrocaffe.Solver} to train, and
 * {@link org.ferrocaffe.Layer} to write a layer. {@link org.ferrocaffe.Net} gives access to every blob.
 *
 * <p>Every failure is an unchecked exception: {@link IllegalArgumentException} for a bad argument,
 * {@link IllegalStateException} for a closed object or a call out of order, and otherwise a subclass of
 * {@link org.ferrocaffe.FerrocaffeException}. Log records go to the {@code java.util.logging} logger
 * {@code org.ferrocaffe}.
 */
package org.ferrocaffe;
