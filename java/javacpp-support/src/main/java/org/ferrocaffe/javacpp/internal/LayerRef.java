package org.ferrocaffe.javacpp.internal;

import org.ferrocaffe.internal.BlobOps;
import org.ferrocaffe.internal.LayerOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;

/**
 * The target of a layer's proxy: a position in a net, which it keeps alive. A layer that was made alone gets a net of
 * its own when it is set up.
 */
public final class LayerRef {
    /** Null for a layer of a caller's net. */
    private final byte[] ownDefinition;
    private NativeNet net;
    private int index;

    public LayerRef(NativeNet net, int index) {
        this.ownDefinition = null;
        this.net = net;
        this.index = index;
    }

    public LayerRef(byte[] definition) {
        LayerOps.get().checkType(definition);
        this.ownDefinition = definition;
    }

    public boolean isAlone() {
        return ownDefinition != null;
    }

    public synchronized boolean isSetUp() {
        return net != null;
    }

    public synchronized NativeNet net() {
        if (net == null) {
            throw new IllegalStateException("the layer is not set up; call SetUp(bottom, top) first");
        }
        return net;
    }

    public synchronized int index() {
        return index;
    }

    public byte[] definition() {
        return isAlone() ? ownDefinition : net().layerDefinition(index());
    }

    /** For a layer that was made alone. As in Caffe, a second set-up keeps the weights. */
    public synchronized void setUp(NativeBlob[] bottoms, NativeBlob[] tops, int rank, int ranks) {
        NativeNet built = LayerOps.get().netAround(ownDefinition, bottoms, tops, rank, ranks);
        for (int i = 0; net != null && i < Math.min(net.params().size(), built.params().size()); i++) {
            BlobOps.get().share(built.params().get(i), Loans.settle(net.params().get(i)), false);
            BlobOps.get().share(built.params().get(i), net.params().get(i), true);
        }
        net = built;
        index = net.layerCount() - 1;
    }

    /** Frees what a layer that was made alone has. */
    public synchronized void close() {
        if (isAlone() && net != null) {
            net.close();
        }
    }

    @Override
    public boolean equals(Object other) {
        return other == this || other instanceof LayerRef && !isAlone()
            && ((LayerRef) other).net == net && ((LayerRef) other).index == index;
    }

    @Override
    public int hashCode() {
        return isAlone() ? System.identityHashCode(this) : 31 * net.hashCode() + index;
    }
}
