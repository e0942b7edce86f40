package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Tiny.assertMatches;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.stream.Collectors;
import org.ferrocaffe.ChannelOrder;
import org.ferrocaffe.Detection;
import org.ferrocaffe.Detector;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Layer;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Photo;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.Server;
import org.ferrocaffe.ServerOptions;
import org.ferrocaffe.ServerStatistics;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.Tensor;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** What the server adds on the Java side. The suite in Rust tests the batching. */
@Timeout(300)
class ServerTest {
    /** Such a batch leaves when it is full or the server closes, and never by the clock. */
    private static final ServerOptions PATIENT = ServerOptions.defaults().withBatching(4, Duration.ofHours(1));

    private static final Semaphore ENTERED = new Semaphore(0);
    private static final Semaphore MAY_LEAVE = new Semaphore(0);
    private static final RuntimeException NEGATIVE = new UnsupportedOperationException("it is negative");

    /** The layer passes its input on. It holds the worker for a 0, and throws for less. */
    @BeforeAll
    static void registerTheGate() {
        Layer.register("ServerGate", setup -> blobs -> {
            float[] values = blobs.bottom(0).read();
            if (values[0] < 0) {
                throw NEGATIVE;
            }
            if (values[0] == 0) {
                ENTERED.release();
                MAY_LEAVE.acquireUninterruptibly();
            }
            blobs.top(0).write(values);
        });
    }

    /** The server outlives its model. */
    private static Server gated(ServerOptions options) {
        String definition = "input: 'x' input_shape { dim: 1 } "
            + "layer { name: 'same' type: 'Scale' bottom: 'x' top: 'same' scale_param { axis: 0 num_axes: 0 } }"
            + "layer { name: 'y' type: 'ServerGate' bottom: 'same' top: 'y' }";
        try (Net net = Net.parse(definition, Phase.TEST, Options.defaults());
                Model model =
                    Model.load(definition.getBytes(StandardCharsets.UTF_8), net.weightsAsBytes(), Options.defaults())) {
            return model.newServer(options);
        }
    }

    private static Tensor number(float value) {
        return Tensor.of(new float[] {value}, 1);
    }

    private static Throwable failureOf(Future<?> future) {
        return assertThrows(ExecutionException.class, future::get).getCause();
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void manyThreadsShareBatchesAndGetCaffesAnswers(Place place) throws Exception {
        Tiny tiny = new Tiny();
        ExecutorService threads = Executors.newFixedThreadPool(32);
        try (Model model = Tiny.load(place); Server server = model.newServer(PATIENT)) {
            server.warmUp(tiny.input.item(0));
            List<Callable<Tensor>> calls = new ArrayList<>();
            for (int call = 0; call < 400; call++) {
                Tensor item = tiny.input.item(call % 2);
                Tensor input = call % 3 == 0 ? Tensor.of(item.buffer().asReadOnlyBuffer(), item.shape()) : item;
                calls.add(() -> server.predict(input));
            }
            List<Future<Tensor>> results = threads.invokeAll(calls);
            for (int call = 0; call < results.size(); call++) {
                assertMatches(tiny.expected.item(call % 2), results.get(call).get());
            }
            ServerStatistics counts = server.statistics();
            assertArrayEquals(new long[] {400, 400, 100, 400},
                new long[] {counts.accepted(), counts.succeeded(), counts.passes(), counts.latency().count()});
            assertTrue(counts.latency().median().compareTo(counts.latency().percentile99()) <= 0);
            assertTrue(counts.queueTime().total().compareTo(counts.latency().total()) < 0);
            assertEquals(400, counts.latency().buckets().get(Duration.ofSeconds(70)));
        } finally {
            threads.shutdown();
        }
    }

    @Test
    void futuresTakeACopyAndFailAlone() throws Exception {
        Tiny tiny = new Tiny();
        float[] pixels = tiny.input.item(1).toArray();
        Map<String, Tensor> inputs = Collections.singletonMap("data", Tensor.of(pixels, 1, 3, 8, 8));
        try (Model model = Tiny.load(Place.CPU)) {
            Server server = model.newServer(PATIENT);
            CompletableFuture<Map<String, Tensor>> good = server.predictAsync(inputs, "prob", "fc1");
            CompletableFuture<Tensor> misshapen = server.predictAsync(Tensor.of(pixels, 1, 1, 8, 24));
            CompletableFuture<?> misnamed = server.predictAsync(inputs, "porb");
            assertInstanceOf(IllegalArgumentException.class, failureOf(server.predictAsync(Collections.emptyMap())));
            Arrays.fill(pixels, 0);
            assertFalse(good.isDone());

            server.close();
            assertEquals(Arrays.asList("prob", "fc1"), new ArrayList<>(good.get().keySet()));
            assertMatches(tiny.expected.item(1), good.get().get("prob"));
            assertInstanceOf(ShapeException.class, failureOf(misshapen));
            Checks.assertNames(failureOf(misnamed).getMessage(), "porb", "prob");
            assertEquals(2, server.statistics().failed());
            assertFails(IllegalStateException.class, () -> server.predict(inputs), "closed");
            assertInstanceOf(IllegalStateException.class, failureOf(server.predictAsync(inputs)));
            server.close();
        }
    }

    @Test
    void photosInOneBatchGetWhatTheyGetAlone() throws Exception {
        List<Photo> photos = Arrays.asList(Photo.of(Tiny.PHOTO), Photo.of(Tiny.PHOTO.resolveSibling("b.png")),
            Photo.of(OpenCvTest.TURNED), Photo.of(ByteBuffer.allocateDirect(60), 4, 5, 15, ChannelOrder.RGB));
        List<String> labels = Arrays.asList("nothing", "cat");
        try (Model model = OpenCvTest.smallSsd(Place.CPU)) {
            Preprocessing centred = OpenCvTest.centred(model);
            try (Detector alone = new Detector(model, centred, labels);
                    Server server = model.newServer(PATIENT.withPhotos(centred, labels))) {
                List<CompletableFuture<List<Detection>>> futures = new ArrayList<>();
                for (Photo photo : photos) {
                    assertInstanceOf(FileException.class, failureOf(server.detectAsync(Photo.of(new byte[9]), 0)));
                    futures.add(server.detectAsync(photo, 0));
                }
                for (int index = 0; index < photos.size(); index++) {
                    Checks.assertClose(numbers(alone.detect(photos.get(index), 0)), numbers(futures.get(index).get()),
                        1e-5, "photo " + index);
                }
                assertEquals(1, server.statistics().passes());
            }
            try (Detector alone = new Detector(model, centred, labels);
                    Server server = model.newServer(ServerOptions.defaults().withPhotos(centred, labels));
                    Server forTensors = model.newServer(ServerOptions.defaults())) {
                assertEquals(alone.detect(photos.get(2), 0.1f), server.detect(photos.get(2), 0.1f));
                assertInstanceOf(ShapeException.class, failureOf(server.classifyAsync(photos.get(2), 1)));
                assertFails(IllegalStateException.class, () -> forTensors.detect(photos.get(0), 0), "photos");
            }
        }
    }

    private static float[] numbers(List<Detection> detections) {
        FloatBuffer numbers = FloatBuffer.allocate(6 * detections.size());
        detections.forEach(found -> numbers.put(
            new float[] {found.index(), found.score(), found.left(), found.top(), found.right(), found.bottom()}));
        return numbers.array();
    }

    @Test
    void aFullQueueRefusesUntilRequestsAreWithdrawn() throws Exception {
        try (Server server = gated(ServerOptions.defaults().withWorkers(1).withQueueCapacity(2))) {
            CompletableFuture<Tensor> running = server.predictAsync(number(0));
            CompletableFuture<Tensor> last;
            try {
                ENTERED.acquire();
                CompletableFuture<Tensor> cancelled = server.predictAsync(number(1));
                CompletableFuture<Tensor> late = server.predictAsync(number(2));
                assertFails(RejectedExecutionException.class, () -> server.predict(number(3)), "full", "2");
                assertInstanceOf(RejectedExecutionException.class, failureOf(server.predictAsync(number(3))));
                assertEquals(2, server.statistics().queued());
                cancelled.cancel(false);
                late.completeExceptionally(new TimeoutException());
                running.cancel(true);

                Thread.currentThread().interrupt();
                assertFails(CancellationException.class, () -> server.predict(number(4)), "interrupted");
                assertTrue(Thread.interrupted());
                last = server.predictAsync(number(5));
            } finally {
                MAY_LEAVE.release();
            }
            assertArrayEquals(new float[] {5}, last.get().toArray());
            ServerStatistics counts = server.statistics();
            assertArrayEquals(new long[] {5, 2, 3, 2},
                new long[] {counts.accepted(), counts.rejected(), counts.cancelled(), counts.succeeded()});
        }
    }

    @Test
    void whatALayerThrowsReachesItsCaller() {
        try (Server server = gated(ServerOptions.defaults())) {
            assertSame(NEGATIVE, assertThrows(RuntimeException.class, () -> server.predict(number(-1))));
            assertSame(NEGATIVE, failureOf(server.predictAsync(number(-1))));
            assertArrayEquals(new float[] {1}, server.predict(number(1)).toArray());
        }
    }

    @Test
    void dependentStagesMayCallAndCloseTheServer() throws Exception {
        Server server = gated(ServerOptions.defaults().withWorkers(1));
        CompletableFuture<Tensor> chained = server.predictAsync(number(0)).thenApply(first -> {
            try (Server closing = server) {
                return closing.predict(number(2));
            }
        });
        ENTERED.acquire();
        MAY_LEAVE.release();
        assertArrayEquals(new float[] {2}, chained.get().toArray());

        ExecutorService stopped = Executors.newSingleThreadExecutor();
        stopped.shutdown();
        try (Server other = gated(ServerOptions.defaults().withExecutor(stopped))) {
            assertInstanceOf(RejectedExecutionException.class, failureOf(other.predictAsync(number(1))));
        }
    }

    private static Set<Thread> workers() {
        return Thread.getAllStackTraces().keySet().stream()
            .filter(thread -> "ferrocaffe-server".equals(thread.getName())).collect(Collectors.toSet());
    }

    @Test
    void workersEndWithTheServerClosedOrNot() throws InterruptedException {
        try (Server server = gated(ServerOptions.defaults().withWorkers(3))) {
            server.predict(number(1));
            assertFalse(workers().isEmpty());
            assertTrue(workers().stream().allMatch(Thread::isDaemon));
        }
        assertEquals(Collections.emptySet(), workers());
        gated(ServerOptions.defaults()).predict(number(1));
        long deadline = System.nanoTime() + TimeUnit.MINUTES.toNanos(2);
        while (!workers().isEmpty()) {
            assertTrue(System.nanoTime() < deadline, "the workers of a collected server remain");
            Checks.collectGarbage();
        }
    }

    @Test
    void optionsOutOfRangeAreRefused() {
        ServerOptions options = ServerOptions.defaults();
        assertFails(IllegalArgumentException.class, () -> options.withWorkers(0), "workers");
        assertFails(IllegalArgumentException.class, () -> options.withQueueCapacity(-1), "-1");
        assertFails(IllegalArgumentException.class, () -> options.withBatching(0, Duration.ZERO), "batch");
        assertFails(IllegalArgumentException.class, () -> options.withBatching(2, Duration.ofDays(1)), "hour");
        try (Model model = Tiny.load(Place.CPU)) {
            assertFails(IllegalArgumentException.class, () -> model.newServer(options.withWorkers(5000)), "4096");
        }
    }
}
