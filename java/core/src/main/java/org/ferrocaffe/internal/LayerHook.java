package org.ferrocaffe.internal;

/** Called around each layer of a net's passes, on their thread. What it throws reaches the pass's caller unchanged. */
public interface LayerHook {
    int BEFORE_FORWARD = 0;
    int AFTER_FORWARD = 1;
    int BEFORE_BACKWARD = 2;
    int AFTER_BACKWARD = 3;

    void reach(int point, int layer);
}
