package org.ferrocaffe.javacpp.internal;

import java.util.Iterator;
import java.util.Objects;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.ferrocaffe.internal.Handle;

/**
 * A {@code Pointer} that stands for a Java object, its target. Every class of the layouts extends it.
 *
 * <p>Any number of proxies may share a target. Closing one ends that proxy alone, unless it made the target. No
 * JavaCPP deallocator is registered: the target frees itself when collected.
 */
public class Proxy extends Pointer {
    static {
        Anchor.prepare();
        DeallocatorThread.endWithClassLoader();
    }

    private final Handle owned;
    private volatile Object target;
    private int references;

    private Proxy(Object target) {
        this.owned = null;
        point(target);
    }

    /** Makes the owner of a new engine object. */
    @SuppressWarnings("this-escape")
    protected Proxy(Handle created) {
        this.owned = created;
        point(created);
        joinScope();
    }

    /** Casts: shares another proxy's target, which must be of this type. */
    protected Proxy(Pointer source, Class<?> type) {
        this(source == null ? null : targetOf(source, type));
    }

    /** A proxy to pass to a cast constructor. */
    public static Pointer proxyTo(Object target) {
        return new Proxy(target);
    }

    public static <T> T targetOf(Pointer pointer, Class<T> type) {
        Objects.requireNonNull(pointer, "a null pointer was passed for a Caffe object");
        if (!(pointer instanceof Proxy)) {
            throw new ClassCastException(pointer.getClass().getName() + " does not point to a Caffe object");
        }
        Object target = ((Proxy) pointer).target;
        if (target == null) {
            throw new IllegalStateException("the " + pointer.getClass().getSimpleName() + " is null or closed");
        }
        if (!type.isInstance(target)) {
            throw new ClassCastException("the " + pointer.getClass().getSimpleName() + " is not of the wanted class");
        }
        return type.cast(target);
    }

    /** For classes whose targets look alike: refuses to cast a proxy of another class. */
    protected static Pointer checkKind(Pointer source, Class<?> kind) {
        if (source != null && !kind.isInstance(source)) {
            throw new ClassCastException("a " + source.getClass().getSimpleName() + " is no " + kind.getSimpleName());
        }
        return source;
    }

    protected final void point(Object newTarget) {
        target = newTarget;
        // Only a token for isNull(): no memory lies behind it.
        address = newTarget == null ? 0 : Integer.toUnsignedLong(newTarget.hashCode()) << 4 | 8;
    }

    private void joinScope() {
        Iterator<PointerScope> scopes = PointerScope.getScopeIterator();
        while (scopes != null && scopes.hasNext()) {
            PointerScope scope = scopes.next();
            if (accepts(scope)) {
                scope.attach(this);
                return;
            }
        }
    }

    private boolean accepts(PointerScope scope) {
        Class<? extends Pointer>[] classes = scope.forClasses();
        if (classes == null || classes.length == 0) {
            return true;
        }
        for (Class<? extends Pointer> type : classes) {
            if (type != null && type.isInstance(this)) {
                return true;
            }
        }
        return false;
    }

    @Override
    public void deallocate(boolean deallocate) {
        if (deallocate) {
            point(null);
            if (owned != null) {
                owned.close();
            }
        }
    }

    @Override
    public void setNull() {
        point(null);
    }

    @Override
    @SuppressWarnings("unchecked")
    public synchronized <P extends Pointer> P retainReference() {
        references++;
        return (P) this;
    }

    @Override
    public synchronized boolean releaseReference() {
        if (target == null || --references > 0) {
            return false;
        }
        deallocate();
        return true;
    }

    @Override
    public synchronized int referenceCount() {
        return target == null ? -1 : references;
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Proxy ? Objects.equals(target, ((Proxy) other).target) : other == null && isNull();
    }

    @Override
    public int hashCode() {
        return Objects.hashCode(target);
    }
}
