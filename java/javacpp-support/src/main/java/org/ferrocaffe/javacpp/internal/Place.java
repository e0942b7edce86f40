package org.ferrocaffe.javacpp.internal;

import org.bytedeco.javacpp.Pointer;

/** The target of an iterator: an index into the target of a container, which it keeps alive. */
public final class Place {
    private final Object container;
    private long index;

    private Place(Object container, long index) {
        this.container = container;
        this.index = index;
    }

    /** A proxy to pass to an iterator's cast constructor. */
    public static Pointer in(Pointer container, long index) {
        return Proxy.proxyTo(new Place(Proxy.targetOf(container, Object.class), index));
    }

    public static Place of(Pointer iterator) {
        return Proxy.targetOf(iterator, Place.class);
    }

    /** A proxy to pass to the container's cast constructor. */
    public Pointer container() {
        return Proxy.proxyTo(container);
    }

    public long index() {
        return index;
    }

    /** The index, for a call that changes the container. */
    public long indexIn(Pointer expected) {
        if (Proxy.targetOf(expected, Object.class) != container) {
            throw new IllegalArgumentException("the iterator belongs to another container");
        }
        return index;
    }

    public void increment() {
        index++;
    }

    public boolean isSameAs(Place other) {
        return container == other.container && index == other.index;
    }
}
