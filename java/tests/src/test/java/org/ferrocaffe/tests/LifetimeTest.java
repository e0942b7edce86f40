package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.FloatBuffer;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatBlobVector;
import org.bytedeco.javacpp.caffe.FloatLayer;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatSGDSolver;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.junit.jupiter.api.Test;

class LifetimeTest extends OnBestDevice {
    /** Makes 4 GiB of blobs that nobody closes, under a heap that never fills, and prints the peak of its memory. */
    static final class ForgetBlobs {
        public static void main(String[] args) throws IOException {
            for (int i = 0; i < 512; i++) {
                new FloatBlob(new int[] {2 << 20}).mutable_cpu_data().fill(1);
            }
            Files.readAllLines(Paths.get("/proc/self/status")).stream()
                .filter(line -> line.matches("Vm(HWM|RSS):.*"))
                .findFirst()
                .ifPresent(line -> System.out.println(Long.parseLong(line.replaceAll("\\D", "")) >> 10));
        }
    }

    @Test
    void useAfterCloseThrowsAndClosingTwiceIsHarmless() {
        FloatNet net = Line.floatNet();
        FloatBlob blob = net.blob_by_name("x");
        FloatPointer view = blob.cpu_data();
        FloatBuffer buffer = view.asBuffer();
        net.close();
        net.close();
        assertTrue(net.isNull());
        assertFails(IllegalStateException.class, net::ForwardBackward, "closed");
        assertFails(IllegalStateException.class, blob::count, "closed");
        assertFails(IllegalStateException.class, () -> view.get(0), "closed");
        assertEquals(Line.X[1], buffer.get(1), "an unchecked buffer keeps its memory");

        Net ours = Line.net(Options.defaults());
        ours.close();
        ours.close();
        assertFails(IllegalStateException.class, ours::forward, "closed");
        assertFails(IllegalStateException.class, () -> ours.blob("x"), "closed");
    }

    @Test
    void closingAChildLeavesItsOwner() {
        FloatSGDSolver solver = new FloatSGDSolver(Line.parse(Line.SOLVER, new SolverParameter()));
        solver.net().blob_by_name("x").close();
        solver.net().close();
        assertEquals(Line.LOSS, Line.feed(solver.net()).ForwardBackward(), 1e-6);
    }

    @Test
    void childrenVectorsCastsAndBuffersKeepTheirMemoryThroughCollections() throws InterruptedException {
        FloatLayer layer = Line.floatNet().layers().get(1);
        FloatBlob blob = Line.floatNet().blob_by_name("x");
        FloatBlobVector vector = new FloatBlobVector(filledBlob());
        FloatPointer view = filledBlob().cpu_data();
        FloatPointer cast = new FloatPointer(filledBlob().cpu_data());
        FloatBuffer buffer = filledBlob().cpu_data().asBuffer();
        Checks.collectGarbage();
        // Freed memory would be handed out again here.
        for (int i = 0; i < 8; i++) {
            filledBlob().mutable_cpu_data().zero();
        }
        assertEquals(4, layer.blobs().get(0).count());
        assertArrayEquals(Line.X, Checks.read(blob.cpu_data()));
        for (float value : new float[] {vector.get(0).cpu_data().get(9), view.get(9), cast.get(9), buffer.get(9)}) {
            assertEquals(7, value);
        }
    }

    private static FloatBlob filledBlob() {
        FloatBlob blob = new FloatBlob(new int[] {1 << 18});
        blob.mutable_cpu_data().put(9, 7);
        return blob;
    }

    @Test
    void aScopeClosesWhatWasMadeInIt() {
        FloatBlob dropped;
        FloatBlob kept;
        try (PointerScope scope = new PointerScope()) {
            dropped = filledBlob();
            kept = filledBlob().retainReference();
            assertSame(scope, PointerScope.getInnerScope());
        }
        assertThrows(IllegalStateException.class, dropped::count);
        assertEquals(7, kept.cpu_data().get(9));
    }

    @Test
    void closingDuringCallsOnOtherThreadsEndsThemWithAnException() throws Exception {
        ExecutorService threads = Executors.newFixedThreadPool(3);
        try {
            for (int round = 0; round < 20; round++) {
                Net net = Line.net(Options.defaults().withDevice(choose()));
                CountDownLatch running = new CountDownLatch(3);
                Callable<Void> loop = () -> {
                    while (true) {
                        assertEquals(Line.LOSS, net.forwardBackward(), 1e-6);
                        running.countDown();
                    }
                };
                List<Future<Void>> loops =
                    Arrays.asList(threads.submit(loop), threads.submit(loop), threads.submit(loop));
                assertTrue(running.await(1, TimeUnit.MINUTES));
                net.close();
                for (Future<Void> ended : loops) {
                    Throwable cause = assertThrows(ExecutionException.class, ended::get).getCause();
                    assertEquals(IllegalStateException.class, cause.getClass());
                }
            }
        } finally {
            threads.shutdownNow();
        }
    }

    @Test
    void threadsThatShareANetTakeTurns() throws Exception {
        FloatNet net = Line.floatNet();
        Callable<Void> passes = () -> {
            for (int i = 0; i < 250; i++) {
                assertEquals(Line.LOSS, net.ForwardBackward(), 1e-6);
            }
            return null;
        };
        ExecutorService threads = Executors.newFixedThreadPool(4);
        try {
            for (Future<Void> ended : threads.invokeAll(Arrays.asList(passes, passes, passes, passes))) {
                ended.get();
            }
        } finally {
            threads.shutdown();
        }
        assertEquals(1000 * Line.GRADIENT[1], net.params().get(0).cpu_diff().get(1), 0.1, "no gradient was lost");
    }

    @Test
    void garbageCollectionFreesWhatNobodyCloses() throws Exception {
        Child child = Child.succeed(Child.jvm("-Xmx128m", ForgetBlobs.class.getName()));
        long peakMebibytes = Long.parseLong(child.out.trim());
        assertTrue(peakMebibytes < 1024, peakMebibytes + " MiB");
    }
}
