package org.ferrocaffe.examples;

import java.time.Duration;
import java.util.ArrayDeque;
import java.util.List;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import java.util.stream.Collectors;
import org.ferrocaffe.Model;
import org.ferrocaffe.Server;
import org.ferrocaffe.ServerOptions;
import org.ferrocaffe.Tensor;

/** The code of docs/serving.md. */
public final class Serving {
    private Serving() {}

    public static List<Tensor> fromManyThreads(Model model, List<Tensor> images) {
        ServerOptions options = ServerOptions.defaults().withBatching(32, Duration.ofMillis(1));
        try (Server server = model.newServer(options)) {
            server.warmUp(images.get(0));
            return images.parallelStream().map(server::predict).collect(Collectors.toList());
        }
    }

    public static void fromOneThread(Server server, Iterable<Tensor> batches, Consumer<Tensor> results) {
        Queue<CompletableFuture<Tensor>> pending = new ArrayDeque<>();
        for (Tensor batch : batches) {
            pending.add(server.predictAsync(batch));
            if (pending.size() > 4) {
                results.accept(pending.remove().join());
            }
        }
        pending.forEach(future -> results.accept(future.join()));
    }
}
