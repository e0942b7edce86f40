package org.ferrocaffe;

import java.util.function.Function;

/**
 * A layer type written in Java or Scala: the counterpart of Caffe's Python layer.
 *
 * <p>A net makes one instance for each layer of the type, and calls it on the thread that runs the pass, one call at
 * a time. It works on the host, so on a GPU its blobs are copied there and back. Whatever it throws ends the pass and
 * reaches the caller unchanged; the net stays usable.
 *
 * <p>A net keeps its layers alive. If a layer refers back to its net, only {@code close()} frees them.
 */
public interface Layer {
    /**
     * Makes {@code type} usable in every definition that is loaded from now on. Registering a type again replaces its
     * factory, and leaves existing nets as they are.
     *
     * @param type the name that definitions give in a layer's {@code type}
     * @param factory makes a layer, usually a constructor; any thread that builds a net may call it
     * @throws IllegalArgumentException if the type is a built-in one
     */
    static void register(String type, Function<LayerSetup, ? extends Layer> factory) {
        LayerAdapter.register(type, factory);
    }

    /**
     * Shapes the tops, when the net is built and before each forward pass. By default each top takes the shape of the
     * bottom with the same index.
     *
     * @throws DefinitionException by default, if there are more tops than bottoms
     */
    default void reshape(LayerBlobs blobs) {
        if (blobs.topCount() > blobs.bottomCount()) {
            throw new DefinitionException(getClass().getName() + " has more tops than bottoms, so it must override "
                + "reshape");
        }
        for (int i = 0; i < blobs.topCount(); i++) {
            blobs.top(i).reshape(blobs.bottom(i).shape());
        }
    }

    /** Writes the values of the tops. */
    void forward(LayerBlobs blobs);

    /**
     * Writes the gradient of each bottom that needs one, and adds to the gradients of the parameters.
     *
     * @throws UnsupportedOperationException by default, if any gradient is needed
     */
    default void backward(LayerBlobs blobs) {
        if (blobs.needsAnyGradient()) {
            throw new UnsupportedOperationException(getClass().getName() + " has no backward pass; override backward, "
                + "or set propagate_down: false for its bottoms");
        }
    }
}
