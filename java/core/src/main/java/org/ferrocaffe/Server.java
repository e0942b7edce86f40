package org.ferrocaffe;

import java.nio.LongBuffer;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Function;
import java.util.function.Supplier;
import org.ferrocaffe.internal.NativeRequest;
import org.ferrocaffe.internal.NativeServer;

/**
 * Runs a {@link Model} for any number of threads, with a bounded queue, a few workers and optional batching. It opens
 * no socket.
 *
 * <p>Each request gets the result or the exception that a {@link Predictor} would give it alone. Beyond those, a full
 * queue gives a {@link RejectedExecutionException}. A thread that is interrupted while it waits withdraws its request,
 * keeps its interrupt status and gets a {@link CancellationException}.
 *
 * <p>The methods that return a future report every failure through it. They copy their inputs before they return.
 * Cancelling the future, or completing it as a timeout does, withdraws the request unless it is already running.
 */
public final class Server implements AutoCloseable {
    private final BlobNames names;
    private final NativeServer server;
    private final Executor executor;
    private final AtomicBoolean closing = new AtomicBoolean();
    /** Null until the server is closed. {@code closing} is its lock. */
    private ServerStatistics finalStatistics;

    Server(Model model, ServerOptions options) {
        names = new BlobNames(model);
        executor = options.executor;
        server = model.startServer(options);
    }

    /** Runs a model that has one input and one output. */
    public Tensor predict(Tensor input) {
        return names.onlyOutput(predict(names.onlyInput(input)));
    }

    /**
     * Runs the model on named inputs.
     *
     * @param inputs a tensor for every input
     * @param outputs the blobs to return, which may be inner ones; none means the model's outputs
     * @return the blobs by name, in the order asked for
     */
    public Map<String, Tensor> predict(Map<String, Tensor> inputs, String... outputs) {
        List<String> wanted = names.outputs(outputs);
        return server.submit(names.inOrder(inputs), wanted).await(answer -> tensors(answer, wanted));
    }

    /** Does what {@link #predict(Tensor)} does, without waiting. */
    public CompletableFuture<Tensor> predictAsync(Tensor input) {
        List<String> wanted = names.outputs();
        return async(() -> server.submit(names.inOrder(names.onlyInput(input)), wanted),
            answer -> names.onlyOutput(tensors(answer, wanted)));
    }

    /** Does what {@link #predict(Map, String...)} does, without waiting. */
    public CompletableFuture<Map<String, Tensor>> predictAsync(Map<String, Tensor> inputs, String... outputs) {
        List<String> wanted = names.outputs(outputs);
        return async(() -> server.submit(names.inOrder(inputs), wanted), answer -> tensors(answer, wanted));
    }

    private static Map<String, Tensor> tensors(Object[] answer, List<String> wanted) {
        Map<String, Tensor> tensors = new LinkedHashMap<>();
        for (int index = 0; index < wanted.size(); index++) {
            tensors.put(wanted.get(index), Tensor.of((float[]) answer[2 * index], (int[]) answer[2 * index + 1]));
        }
        return tensors;
    }

    /**
     * Does what {@link Classifier#classify(Photo, int)} does.
     *
     * @throws IllegalStateException unless the server was made {@link ServerOptions#withPhotos with photos}
     */
    public List<Classification> classify(Photo photo, int count) {
        return server.classify(photo.toNative(), count).await(Server::classes);
    }

    /** Decodes the photo, and does the rest of {@link #classify} without waiting. */
    public CompletableFuture<List<Classification>> classifyAsync(Photo photo, int count) {
        return async(() -> server.classify(photo.toNative(), count), Server::classes);
    }

    private static List<Classification> classes(Object[] answer) {
        return PhotoBatch.outcome(answer, Classification::new).get();
    }

    /**
     * Does what {@link Detector#detect(Photo, float)} does.
     *
     * @throws IllegalStateException unless the server was made {@link ServerOptions#withPhotos with photos}
     */
    public List<Detection> detect(Photo photo, float threshold) {
        return server.detect(photo.toNative(), threshold).await(Server::objects);
    }

    /** Decodes the photo, and does the rest of {@link #detect} without waiting. */
    public CompletableFuture<List<Detection>> detectAsync(Photo photo, float threshold) {
        return async(() -> server.detect(photo.toNative(), threshold), Server::objects);
    }

    private static List<Detection> objects(Object[] answer) {
        return PhotoBatch.outcome(answer, Detection::new).get();
    }

    private <T> CompletableFuture<T> async(Supplier<NativeRequest> submit, Function<Object[], T> read) {
        try {
            return submit.get().toFuture(read, executor);
        } catch (RuntimeException e) {
            CompletableFuture<T> failed = new CompletableFuture<>();
            failed.completeExceptionally(e);
            return failed;
        }
    }

    /** Does what {@link #warmUp(Map, String...)} does, for a model that has one input and one output. */
    public void warmUp(Tensor input) {
        warmUp(names.onlyInput(input));
    }

    /**
     * Runs a typical request on every worker, alone and in batches, so that no caller waits for plans, tuning or
     * memory. The statistics do not count it.
     */
    public void warmUp(Map<String, Tensor> inputs, String... outputs) {
        server.warmUp(names.inOrder(inputs), names.outputs(outputs));
    }

    /** Returns the counters and latencies, also after {@link #close()}. */
    public ServerStatistics statistics() {
        synchronized (closing) {
            return finalStatistics != null ? finalStatistics
                : new ServerStatistics(LongBuffer.wrap(server.statistics()));
        }
    }

    /**
     * Refuses further requests, finishes those that were accepted, ends the workers and frees their memory. The model
     * stays open. It does nothing the second time.
     */
    @Override
    public void close() {
        if (closing.compareAndSet(false, true)) {
            server.stop();
            synchronized (closing) {
                finalStatistics = statistics();
                server.close();
            }
        }
    }
}
