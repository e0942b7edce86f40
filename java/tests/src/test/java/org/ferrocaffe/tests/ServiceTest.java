package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertNames;
import static org.ferrocaffe.tests.Tiny.assertMatches;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.abort;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.HttpURLConnection;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.Proxy;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.ferrocaffe.Classification;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.Model;
import org.ferrocaffe.Server;
import org.ferrocaffe.ServerOptions;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.examples.ClassifyService;
import org.ferrocaffe.examples.Serving;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;

/** The code of docs/serving.md is that of the examples, and does what the page says. */
@Timeout(300)
class ServiceTest {
    private static final List<String> LABELS = Arrays.asList("ant", "bee", "crab", "d\u00f6gling", "eel");

    @Test
    void everyCodeBlockIsPartOfAnExample() throws IOException {
        assertTrue(GuideTest.pageOfExamples(Paths.get("docs/serving.md")).contains("```java"));
    }

    @Test
    void bothWaysOfCallingKeepTheOrder() throws IOException {
        Tiny tiny = new Tiny();
        List<Tensor> images = new ArrayList<>();
        Collections.nCopies(10, tiny.input).forEach(pair -> Collections.addAll(images, pair.item(0), pair.item(1)));
        Tensor expected = Tensor.concat(Collections.nCopies(10, tiny.expected));
        try (Model model = Tiny.load(Place.CPU); Server server = model.newServer(ServerOptions.defaults())) {
            assertMatches(expected, Tensor.concat(Serving.fromManyThreads(model, images)));
            List<Tensor> results = new ArrayList<>();
            Serving.fromOneThread(server, images, results::add);
            assertMatches(expected, Tensor.concat(results));
        }
    }

    /** The status, a line break and the text. A null body makes it a GET. */
    private static String send(InetSocketAddress address, String path, byte[] body) throws Exception {
        URI uri = new URI("http", null, address.getAddress().getHostAddress(), address.getPort(), path, null, null);
        HttpURLConnection connection = (HttpURLConnection) uri.toURL().openConnection(Proxy.NO_PROXY);
        // With connections that stay open, the client would now and then send a request twice.
        connection.setRequestProperty("Connection", "close");
        if (body != null) {
            connection.setDoOutput(true);
            try (OutputStream stream = connection.getOutputStream()) {
                stream.write(body);
            }
        }
        int status = connection.getResponseCode();
        try (InputStream stream = status == 200 ? connection.getInputStream() : connection.getErrorStream();
                Scanner text = new Scanner(stream, "UTF-8")) {
            return status + "\n" + text.useDelimiter("\\A").next();
        }
    }

    private static void assertAnswers(List<Classification> expected, String answer) {
        String[] lines = answer.split("\n");
        assertEquals("200", lines[0], answer);
        assertEquals(1 + expected.size(), lines.length);
        for (int rank = 0; rank < expected.size(); rank++) {
            String[] fields = lines[1 + rank].split("\t");
            assertEquals(expected.get(rank).score(), Float.parseFloat(fields[0]), 1e-4);
            assertEquals(expected.get(rank).score(), expected.stream().filter(found -> found.label().equals(fields[1]))
                .findFirst().get().score(), 1e-4);
        }
    }

    @Test
    void theServiceAnswersEveryClientUnderLoad() throws Exception {
        try {
            Class.forName("com.sun.net.httpserver.HttpServer");
        } catch (ClassNotFoundException e) {
            abort("this Java runtime lacks jdk.httpserver");
        }
        List<byte[]> files = new ArrayList<>();
        for (String name : new String[] {"a.png", "b.png", "c.png"}) {
            files.add(Files.readAllBytes(Tiny.PHOTO.resolveSibling(name)));
        }
        files.add(Arrays.copyOf(files.get(0), 20));
        // Fewer than the queue holds, so that none is refused.
        ExecutorService clients = Executors.newFixedThreadPool(32);
        InetSocketAddress anyPort = new InetSocketAddress(InetAddress.getLoopbackAddress(), 0);
        try (Model model = Tiny.load(Place.CPU);
                Classifier alone = new Classifier(model, model.preprocessing().withMean(104, 117, 123), LABELS);
                ClassifyService service = new ClassifyService(ClassifyService.start(model, LABELS), anyPort)) {
            List<Callable<String>> requests = new ArrayList<>();
            for (int request = 0; request < 800; request++) {
                byte[] file = files.get(request % 4);
                requests.add(() -> send(service.address(), "/classify", file));
            }
            List<Future<String>> answers = clients.invokeAll(requests);
            for (int request = 0; request < answers.size(); request++) {
                String answer = answers.get(request).get();
                if (request % 4 == 3) {
                    assertTrue(answer.startsWith("400\n"), answer);
                } else {
                    assertAnswers(alone.classify(files.get(request % 4), 5), answer);
                }
            }
            assertNames(send(service.address(), "/metrics", null), "200\n", "ferrocaffe_succeeded_total 600\n",
                "ferrocaffe_queued 0\n", "_bucket{le=\"70.0\"} 600\n", "ferrocaffe_latency_seconds_count 600\n");
            assertTrue(send(service.address(), "/classify", new byte[(8 << 20) + 1]).startsWith("413\n"));
            assertTrue(send(service.address(), "/classify", null).startsWith("404\n"));
        } finally {
            clients.shutdown();
        }
    }
}
