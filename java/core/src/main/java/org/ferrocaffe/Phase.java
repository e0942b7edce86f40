package org.ferrocaffe;

/** Selects the layers of a definition that apply, and how layers such as Dropout behave. */
public enum Phase {
    // The order gives Caffe's numbers.

    /** Training. */
    TRAIN,
    /** Testing and inference. */
    TEST
}
