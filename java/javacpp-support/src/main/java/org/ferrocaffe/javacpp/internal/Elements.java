package org.ferrocaffe.javacpp.internal;

import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.HostBuffer;

/** The contents of a vector. It holds its elements' targets, and so keeps them alive. */
public final class Elements {
    private final String vectorName;
    private final List<Object> items;

    private Elements(String vectorName, Collection<?> items) {
        this.vectorName = vectorName;
        this.items = new ArrayList<>(items);
    }

    /** A proxy to pass to the named vector's cast constructor. */
    public static Pointer vector(String vectorName, Collection<?> targets) {
        return Proxy.proxyTo(new Elements(vectorName, targets));
    }

    public static Elements of(Pointer vector) {
        return Proxy.targetOf(vector, Elements.class);
    }

    public static Pointer checkCast(Pointer vector, String vectorName) {
        if (vector != null && !of(vector).vectorName.equals(vectorName)) {
            throw new ClassCastException("a " + of(vector).vectorName + " is not a " + vectorName);
        }
        return vector;
    }

    /** What a vector of pointers stores for an element. */
    public static Object share(Pointer element) {
        return element == null ? null : Proxy.targetOf(element, Object.class);
    }

    public synchronized int size() {
        return items.size();
    }

    public synchronized void resize(long size, Supplier<?> blank) {
        if (size < 0 || size > Integer.MAX_VALUE) {
            throw new IllegalArgumentException("a " + vectorName + " cannot have " + size + " elements");
        }
        items.subList((int) Math.min(size, items.size()), items.size()).clear();
        while (items.size() < size) {
            items.add(blank.get());
        }
    }

    public synchronized Object get(long index) {
        HostBuffer.checkRange(index, 1, items.size());
        return items.get((int) index);
    }

    public synchronized void set(long index, Object item) {
        HostBuffer.checkRange(index, 1, items.size());
        items.set((int) index, item);
    }

    public synchronized void add(Object item) {
        items.add(item);
    }

    public synchronized void insert(long index, Object item) {
        HostBuffer.checkRange(index, 0, items.size());
        items.add((int) index, item);
    }

    public synchronized void remove(long index) {
        HostBuffer.checkRange(index, 1, items.size());
        items.remove((int) index);
    }

    /** Takes what {@code copy} makes of each of another vector's elements. */
    public void assign(Elements other, UnaryOperator<Object> copy) {
        List<Object> copies;
        synchronized (other) {
            copies = new ArrayList<>(other.items);
        }
        copies.replaceAll(item -> item == null ? null : copy.apply(item));
        synchronized (this) {
            items.clear();
            items.addAll(copies);
        }
    }

    /** All elements, for a call that needs each to be set. */
    public synchronized <T> T[] toArray(T[] type) {
        int unset = items.indexOf(null);
        if (unset >= 0) {
            throw new IllegalArgumentException("element " + unset + " of the " + vectorName + " was never set");
        }
        return items.toArray(type);
    }
}
