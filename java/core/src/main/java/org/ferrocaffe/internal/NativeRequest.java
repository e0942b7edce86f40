package org.ferrocaffe.internal;

import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import java.util.function.Function;

/** A request that a server has accepted. The wait for it is on this side, where it can be interrupted. */
public final class NativeRequest extends Handle {
    /** A worker completes it: with what a Java layer threw, or else with null. */
    private final CompletableFuture<Throwable> ended;

    NativeRequest(long id, NativeServer server, CompletableFuture<Throwable> ended) {
        super(id, server);
        this.ended = ended;
    }

    /** Waits for the end, returns what {@code read} makes of the answer, and closes the request. */
    public <T> T await(Function<Object[], T> read) {
        try {
            return result(ended.get(), read);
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
    public <T> CompletableFuture<T> toFuture(Function<Object[], T> read, Executor executor) {
        CompletableFuture<T> future = new CompletableFuture<>();
        future.whenComplete((value, failure) -> {
            if (!ended.isDone()) {
                cancel();
            }
        });
        ended.thenAcceptAsync(thrown -> future.complete(result(thrown, read)), executor)
            .whenComplete((nothing, wrapped) -> {
                close();
                if (wrapped != null) {
                    future.completeExceptionally(wrapped.getCause());
                }
            });
        return future;
    }

    private <T> T result(Throwable thrown, Function<Object[], T> read) {
        if (thrown != null) {
            throw NativeRequest.<RuntimeException>unchecked(thrown);
        }
        return read.apply(answer());
    }

    /** A layer in Scala may throw a checked exception. */
    @SuppressWarnings("unchecked")
    private static <E extends Throwable> E unchecked(Throwable thrown) throws E {
        throw (E) thrown;
    }

    /** For each output its values and its shape, or a photo's answer as a {@link NativeImageModel} gives it. */
    private native Object[] answer();

    private native boolean cancel();
}
