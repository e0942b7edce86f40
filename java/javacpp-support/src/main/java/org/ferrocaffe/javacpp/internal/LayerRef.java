package org.ferrocaffe.javacpp.internal;

import org.ferrocaffe.internal.NativeNet;

/** The target of a layer's proxy: a position in a net, which it keeps alive. */
public final class LayerRef {
    public final NativeNet net;
    public final int index;

    public LayerRef(NativeNet net, int index) {
        this.net = net;
        this.index = index;
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof LayerRef && ((LayerRef) other).net == net && ((LayerRef) other).index == index;
    }

    @Override
    public int hashCode() {
        return 31 * net.hashCode() + index;
    }

    public String name() {
        return net.layerNames()[index];
    }
}
