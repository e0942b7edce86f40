package org.ferrocaffe.spark;

import java.util.Deque;
import java.util.concurrent.ConcurrentLinkedDeque;
import java.util.function.Consumer;
import java.util.function.Supplier;
import org.apache.spark.TaskContext;
import org.apache.spark.util.TaskCompletionListener;

/** Predictors or solvers that any task can use. An executor has only as many as it has run tasks at once. */
final class Pool<T> implements Residents.Resident {
    private final Deque<T> idle = new ConcurrentLinkedDeque<>();
    private final Consumer<T> closer;

    private Pool(Consumer<T> closer) {
        this.closer = closer;
    }

    /** The calling task has it to itself until it ends. */
    @SuppressWarnings("unchecked")
    static <T> T borrow(String key, Supplier<T> make, Consumer<T> closer) {
        return ((Pool<T>) Residents.borrow(key, Pool.class, () -> new Pool<>(closer))).take(make);
    }

    private T take(Supplier<T> make) {
        T waiting = idle.pollFirst();
        T item = waiting != null ? waiting : make.get();
        // Listeners run in reverse, so this one precedes the end of the pool's loan.
        TaskContext.get().addTaskCompletionListener((TaskCompletionListener) task -> {
            if (task.isFailed() || task.isInterrupted()) {
                closer.accept(item);
            } else {
                idle.addFirst(item);
            }
        });
        return item;
    }

    @Override
    public void close() {
        idle.forEach(closer);
    }
}
