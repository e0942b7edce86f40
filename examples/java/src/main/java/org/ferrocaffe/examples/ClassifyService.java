package org.ferrocaffe.examples;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.nio.file.Paths;
import java.time.Duration;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.RejectedExecutionException;
import java.util.logging.Level;
import java.util.logging.Logger;
import org.ferrocaffe.Classification;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Labels;
import org.ferrocaffe.Latencies;
import org.ferrocaffe.Model;
import org.ferrocaffe.Photo;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.Server;
import org.ferrocaffe.ServerOptions;
import org.ferrocaffe.ServerStatistics;
import org.ferrocaffe.Tensor;

/**
 * Classifies images over HTTP, for a model with ImageNet's mean colour. {@code POST /classify} takes an image file and
 * answers with a score and a label on each line. {@code GET /metrics} answers in Prometheus's format.
 */
public final class ClassifyService implements AutoCloseable {
    /** Each holds one file and its pixels, so they bound the memory. The queue is shorter, so that overload shows. */
    private static final int THREADS = 64;
    private static final int QUEUE_CAPACITY = 48;
    private static final int MAX_FILE_BYTES = 8 << 20;
    private static final int MAX_PIXELS = 16_000_000;

    private final Server server;
    private final HttpServer http;
    private final ExecutorService threads = Executors.newFixedThreadPool(THREADS);

    /** Takes the server over. With port 0 the system chooses one. */
    public ClassifyService(Server server, InetSocketAddress address) throws IOException {
        this.server = server;
        http = HttpServer.create(address, 4 * THREADS);
        http.createContext("/", this::handle);
        http.setExecutor(threads);
        http.start();
    }

    public static void main(String[] args) throws IOException {
        if (args.length != 3 && args.length != 4) {
            System.err.println("usage: ClassifyService PORT DEPLOY.prototxt WEIGHTS.caffemodel [LABELS.txt]");
            System.exit(2);
        }
        InetSocketAddress address = new InetSocketAddress(InetAddress.getLoopbackAddress(), Integer.parseInt(args[0]));
        List<String> labels = args.length == 4 ? Labels.read(Paths.get(args[3])) : Collections.emptyList();
        try (Model model = Model.load(Paths.get(args[1]), Paths.get(args[2]))) {
            ClassifyService service = new ClassifyService(start(model, labels), address);
            Runtime.getRuntime().addShutdownHook(new Thread(service::close));
            System.out.println("Listening on " + service.address());
        }
    }

    public static Server start(Model model, List<String> labels) {
        Preprocessing preprocessing = model.preprocessing().withMean(104, 117, 123).withMaxPixels(MAX_PIXELS);
        Server server = model.newServer(ServerOptions.defaults()
            .withPhotos(preprocessing, labels)
            .withBatching(16, Duration.ofMillis(1))
            .withQueueCapacity(QUEUE_CAPACITY));
        String input = model.inputNames().get(0);
        int[] shape = model.shape(input);
        Tensor blank = Tensor.of(new float[shape[1] * shape[2] * shape[3]], 1, shape[1], shape[2], shape[3]);
        server.warmUp(Collections.singletonMap(input, blank));
        return server;
    }

    public InetSocketAddress address() {
        return http.getAddress();
    }

    private void handle(HttpExchange exchange) throws IOException {
        String route = exchange.getRequestMethod() + " " + exchange.getRequestURI().getPath();
        try {
            if ("POST /classify".equals(route)) {
                classify(exchange);
            } else if ("GET /metrics".equals(route)) {
                reply(exchange, 200, metrics(server.statistics()));
            } else {
                reply(exchange, 404, "there are POST /classify and GET /metrics\n");
            }
        } catch (RuntimeException e) {
            Logger.getLogger(ClassifyService.class.getName()).log(Level.SEVERE, "a request failed", e);
            reply(exchange, 500, "the service has failed\n");
        } finally {
            exchange.close();
        }
    }

    private void classify(HttpExchange exchange) throws IOException {
        byte[] file = readAtMost(exchange.getRequestBody(), MAX_FILE_BYTES);
        if (file == null) {
            reply(exchange, 413, "a file may have at most " + MAX_FILE_BYTES + " bytes\n");
            return;
        }
        try {
            StringBuilder lines = new StringBuilder();
            for (Classification found : server.classify(Photo.of(file), 5)) {
                lines.append(found.score()).append('\t').append(found.label()).append('\n');
            }
            reply(exchange, 200, lines.toString());
        } catch (FileException e) {
            reply(exchange, 400, e.getMessage() + "\n");
        } catch (RejectedExecutionException e) {
            exchange.getResponseHeaders().set("Retry-After", "1");
            reply(exchange, 503, e.getMessage() + "\n");
        }
    }

    private static String metrics(ServerStatistics statistics) {
        StringBuilder text = new StringBuilder();
        text.append("ferrocaffe_succeeded_total " + statistics.succeeded() + "\n");
        text.append("ferrocaffe_failed_total " + statistics.failed() + "\n");
        text.append("ferrocaffe_rejected_total " + statistics.rejected() + "\n");
        text.append("ferrocaffe_passes_total " + statistics.passes() + "\n");
        text.append("ferrocaffe_queued " + statistics.queued() + "\n");
        Latencies latency = statistics.latency();
        text.append("# TYPE ferrocaffe_latency_seconds histogram\n");
        latency.buckets().forEach((bound, count) ->
            text.append("ferrocaffe_latency_seconds_bucket{le=\"" + bound.toNanos() / 1e9 + "\"} " + count + "\n"));
        text.append("ferrocaffe_latency_seconds_bucket{le=\"+Inf\"} " + latency.count() + "\n");
        text.append("ferrocaffe_latency_seconds_sum " + latency.total().toNanos() / 1e9 + "\n");
        text.append("ferrocaffe_latency_seconds_count " + latency.count() + "\n");
        return text.toString();
    }

    /** Null if there is more. */
    private static byte[] readAtMost(InputStream body, int limit) throws IOException {
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        byte[] piece = new byte[8192];
        for (int count = body.read(piece); count >= 0; count = body.read(piece)) {
            if (bytes.size() + count > limit) {
                return null;
            }
            bytes.write(piece, 0, count);
        }
        return bytes.toByteArray();
    }

    private static void reply(HttpExchange exchange, int status, String text) throws IOException {
        byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
        exchange.getResponseHeaders().set("Content-Type", "text/plain; charset=utf-8");
        exchange.sendResponseHeaders(status, bytes.length);
        try (OutputStream body = exchange.getResponseBody()) {
            body.write(bytes);
        }
    }

    /** Gives the requests in progress a second to finish. */
    @Override
    public void close() {
        http.stop(1);
        threads.shutdown();
        server.close();
    }
}
