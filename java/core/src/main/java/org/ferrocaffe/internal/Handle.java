package org.ferrocaffe.internal;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.LongFunction;
import java.util.function.Supplier;

/**
 * Owns one entry of the library's handle table, until it is closed or collected.
 *
 * <p>Native methods take the handle itself and read its id, so it cannot be collected during a call. The table
 * refuses a closed id and defers the freeing of an object in use: no check is needed on this side.
 */
public abstract class Handle implements AutoCloseable {
    /** An attachment that has engine objects of its own. */
    public interface Dependent {
        /** Called when the handle closes. */
        void close();
    }

    /** Read by the library. */
    private final long id;
    private final Handle owner;
    private final Reclaimer.Claim claim;
    private final List<Handle> children = new ArrayList<>(0);
    private final Map<Class<?>, Object> attachments = new ConcurrentHashMap<>(0);
    private volatile boolean closed;

    Handle(long id, Handle owner) {
        this.id = id;
        this.owner = owner;
        this.claim = Reclaimer.claim(this, id);
    }

    /** The handle that this one closes with and keeps alive, or null. */
    public final Handle owner() {
        return owner;
    }

    /** The one object of a class that lives with this handle, made on first use. Others may be made and dropped. */
    public final <T> T attach(Class<T> type, Supplier<T> make) {
        checkOpen();
        return type.cast(cached(attachments, type, make));
    }

    /** Unlike {@code computeIfAbsent} it holds no lock while it makes the value, which may call in, or close. */
    static <K, V> V cached(Map<K, V> cache, K key, Supplier<? extends V> make) {
        V known = cache.get(key);
        if (known != null) {
            return known;
        }
        V made = make.get();
        known = cache.putIfAbsent(key, made);
        return known != null ? known : made;
    }

    /** Null if none was made. */
    public final <T> T attached(Class<T> type) {
        return type.cast(attachments.get(type));
    }

    /** Wraps new entries as children, which close with this handle. */
    final <T extends Handle> List<T> adopt(long[] ids, LongFunction<T> wrap) {
        List<T> adopted = new ArrayList<>(ids.length);
        for (long childId : ids) {
            adopted.add(wrap.apply(childId));
        }
        synchronized (children) {
            children.addAll(adopted);
        }
        if (closed) {
            close();
        }
        return Collections.unmodifiableList(adopted);
    }

    /** For answers that come from a cache on this side. */
    final void checkOpen() {
        if (closed) {
            throw new IllegalStateException("the object has been closed");
        }
    }

    @Override
    public void close() {
        closed = true;
        List<Handle> closing;
        synchronized (children) {
            closing = new ArrayList<>(children);
            children.clear();
        }
        closing.forEach(Handle::close);
        for (Object attachment : attachments.values()) {
            if (attachment instanceof Dependent) {
                ((Dependent) attachment).close();
            }
        }
        attachments.clear();
        claim.release();
    }
}
