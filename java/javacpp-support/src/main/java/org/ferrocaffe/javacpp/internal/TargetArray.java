package org.ferrocaffe.javacpp.internal;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Supplier;
import org.ferrocaffe.internal.Handle;

/** The objects that a constructor such as {@code FloatBlob(long)} makes. Each is made when it is first reached. */
final class TargetArray {
    final long size;
    private final Supplier<?> blank;
    private final Map<Long, Object> reached = new ConcurrentHashMap<>();

    TargetArray(long size, Object first, Supplier<?> blank) {
        this.size = size;
        this.blank = blank;
        reached.put(0L, first);
    }

    Object get(long index) {
        return reached.computeIfAbsent(index, unused -> blank.get());
    }

    /** For an array of handles. */
    void close() {
        reached.values().forEach(target -> ((Handle) target).close());
    }
}
