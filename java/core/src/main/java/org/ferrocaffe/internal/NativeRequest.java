package org.ferrocaffe.internal;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import java.util.function.Function;
import org.ferrocaffe.Tensor;

/** A request that a server has accepted. The wait for it is on this side, where it can be interrupted. */
public final class NativeRequest extends Handle {
    /** A worker completes it: with what a Java layer threw, or else with null. */
    private final CompletableFuture<Throwable> ended;

    NativeRequest(long id, NativeServer server, CompletableFuture<Throwable> ended) {
        super(id, server);
        this.ended = ended;
    }

    /** Waits for the end, returns what {@code fetch} makes of the request, and closes it. */
    public <T> T await(Function<NativeRequest, T> fetch) {
        try {
            return result(ended.get(), fetch);
        } catch (InterruptedException e) {
            cancel();
            Thread.currentThread().interrupt();
            throw new CancellationException("the thread was interrupted while it waited for the server");
        } catch (ExecutionException e) {
            throw new IllegalStateException(e);
        } finally {
            close();
        }
    }

    /** The same as a future, which is completed on the executor. Whoever else completes it cancels the request. */
    public <T> CompletableFuture<T> toFuture(Function<NativeRequest, T> fetch, Executor executor) {
        CompletableFuture<T> future = new CompletableFuture<>();
        future.whenComplete((value, failure) -> {
            if (!ended.isDone()) {
                cancel();
            }
        });
        ended.thenAcceptAsync(thrown -> future.complete(result(thrown, fetch)), executor)
            .whenComplete((nothing, wrapped) -> {
                close();
                if (wrapped != null) {
                    future.completeExceptionally(wrapped.getCause());
                }
            });
        return future;
    }

    private <T> T result(Throwable thrown, Function<NativeRequest, T> fetch) {
        if (thrown != null) {
            throw NativeRequest.<RuntimeException>unchecked(thrown);
        }
        return fetch.apply(this);
    }

    /** A layer in Scala may throw a checked exception. */
    @SuppressWarnings("unchecked")
    private static <E extends Throwable> E unchecked(Throwable thrown) throws E {
        throw (E) thrown;
    }

    /** The outputs under the names that were asked for. It throws the request's failure, and works once. */
    public Map<String, Tensor> tensors(List<String> names) {
        Object[] parts = fetchTensors();
        Map<String, Tensor> tensors = new LinkedHashMap<>();
        for (int index = 0; index < names.size(); index++) {
            tensors.put(names.get(index), Tensor.of((float[]) parts[2 * index], (int[]) parts[2 * index + 1]));
        }
        return tensors;
    }

    private native Object[] fetchTensors();

    private native boolean cancel();
}
