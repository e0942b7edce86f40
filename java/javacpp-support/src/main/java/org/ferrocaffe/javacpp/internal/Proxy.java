package org.ferrocaffe.javacpp.internal;

import java.util.Objects;
import java.util.function.Supplier;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Handle;
import org.ferrocaffe.internal.HostBuffer;

/**
 * A {@code Pointer} that stands for a Java object, its target. Every class of the layouts extends it.
 *
 * <p>Any number of proxies may share a target. Closing one ends that proxy alone, unless it made the target. No
 * JavaCPP deallocator is registered: the target frees itself when collected.
 */
public class Proxy extends Pointer {
    static {
        JavaCppVersions.prepare();
        Anchor.prepare();
        DeallocatorThread.endWithClassLoader();
    }

    private volatile Handle owned;
    private volatile Object target;
    private int references;
    /** Null for a single object. */
    private TargetArray array;
    /** The index in the array of position 0. */
    private long origin;

    private Proxy(Object target) {
        point(target);
    }

    /** Makes the owner of a new engine object. */
    @SuppressWarnings("this-escape")
    protected Proxy(Handle created) {
        this.owned = created;
        point(created);
        JavaCppVersions.joinScope(this);
    }

    /** Casts: shares another proxy's target, which must be of this type. */
    protected Proxy(Pointer source, Class<?> type) {
        this(source == null ? null : targetOf(source, type));
        if (source != null && ((Proxy) source).array != null) {
            Proxy other = (Proxy) source;
            array = other.array;
            origin = other.origin;
            position = other.position;
            limit = other.limit;
            capacity = other.capacity;
        }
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

    /** For {@code Init}: makes this the owner of another object. The old one lives on while others refer to it. */
    protected final void replace(Supplier<Handle> replacement) {
        targetOf(this, Object.class);
        if (owned == null) {
            throw new IllegalStateException("only the " + getClass().getSimpleName()
                + " that made its object can be initialised again, and this one was cast or belongs to another");
        }
        owned = replacement.get();
        point(owned);
    }

    /** Makes this the first of so many objects. The others are made when {@link #seek} reaches them. */
    protected final void becomeArray(long size, Supplier<?> blank) {
        HostBuffer.checkRange(0, 1, size);
        array = new TargetArray(size, target, blank);
        limit = size;
        capacity = size;
    }

    /** JavaCPP's {@code position(long)}. A single object is an array of one. */
    protected final void seek(long index) {
        HostBuffer.checkRange(origin + index, 1, array == null ? 1 : array.size);
        if (array != null && !isNull()) {
            point(array.get(origin + index));
            position = index;
        }
    }

    /** JavaCPP's {@code offsetAddress}: positions count from so many objects further on. */
    protected final void moveOrigin(long offset) {
        origin += offset;
        limit = Math.max(0, limit - offset);
        capacity = Math.max(0, capacity - offset);
        seek(position);
    }

    @Override
    public void deallocate(boolean deallocate) {
        if (deallocate) {
            point(null);
            if (owned != null) {
                owned.close();
                if (array != null) {
                    array.close();
                }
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
