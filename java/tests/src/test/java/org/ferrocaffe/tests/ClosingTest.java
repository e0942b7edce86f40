package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.function.Supplier;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatMemoryDataLayer;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.ferrocaffe.Blob;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.javacpp.internal.FloatView;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Closing frees memory without a collection. Each case runs in a child JVM that ignores {@code System.gc()}. */
class ClosingTest {
    /** Above 32 MiB, glibc unmaps a block when it is freed, so a late access would end the process. */
    private static final int FLOATS = 9 << 20;
    private static final int FEW_FLOATS = 1 << 20;
    private static final long MEBIBYTES = (long) FLOATS * Float.BYTES >> 20;
    private static final String NET = "input: 'x' input_shape { dim: " + FLOATS + " } "
        + "layer { name: 'y' type: 'Power' bottom: 'x' top: 'y' power_param { shift: 1 } }";

    static final class Case {
        public static void main(String[] args) throws Exception {
            ClosingTest.class.getDeclaredMethod(args[0]).invoke(null);
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {
        "closedObjects", "closedDuringAccess", "closedDuringElementReads", "closedDuringPointerCopies",
    })
    void memoryIsFreedAtOnce(String name) throws Exception {
        Child.succeed(Child.jvm("-XX:+DisableExplicitGC", "-XX:+UseSerialGC", "-Xmn256m", "-Xmx400m",
            Case.class.getName(), name));
    }

    private static FloatBuffer ones() {
        FloatBuffer ones =
            ByteBuffer.allocateDirect(FLOATS * Float.BYTES).order(ByteOrder.nativeOrder()).asFloatBuffer();
        for (int i = 0; i < FLOATS; i++) {
            ones.put(i, 1);
        }
        return ones;
    }

    /** What the use returns stays reachable, so no collection could help. */
    private static void assertFreed(String what, String figure, Supplier<Object> use) throws IOException {
        List<Object> kept = new ArrayList<>(Arrays.asList(use.get()));
        long before = Checks.mebibytes(figure);
        for (int i = 0; i < 4; i++) {
            kept.add(use.get());
            assertEquals(0, Ferrocaffe.liveHostBytes(), what);
        }
        // The JVM's own threads take address space in larger steps.
        long growth = Checks.mebibytes(figure) - before;
        assertTrue(growth < ("VmRSS".equals(figure) ? 1 : 3) * MEBIBYTES, what + " kept " + growth + " MiB");
        assertEquals(5, kept.size());
    }

    static void closedObjects() throws IOException {
        FloatBuffer ones = ones();
        float[] values = new float[FLOATS];
        Arrays.fill(values, 1);
        assertFreed("a Net", "VmSize", () -> {
            try (Net net = Net.parse(NET, Phase.TEST, Options.defaults())) {
                net.blob("x").write(ones);
                net.forward();
                net.blob("y").readInto(FloatBuffer.wrap(values));
                assertEquals(2, values[FLOATS - 1]);
                return net.blob("y");
            }
        });
        assertFreed("the legacy layout's net", "VmRSS", () -> {
            try (FloatNet net = OnBestDevice.netOf(NET)) {
                net.blob_by_name("x").set_cpu_data(ones);
                FloatPointer result = net.Forward().get(0).cpu_data();
                assertEquals(2, result.get(FLOATS - 1));
                return result;
            }
        });
        assertFreed("a blob that grew", "VmRSS", () -> {
            try (org.bytedeco.caffe.FloatBlob blob = new org.bytedeco.caffe.FloatBlob(new int[] {FLOATS - 1})) {
                FloatPointer outgrown = blob.mutable_cpu_data().fill(1);
                blob.Reshape(new int[] {FLOATS});
                return Arrays.asList(outgrown, blob.mutable_cpu_data().put(values));
            }
        });
        assertFreed("an array of blobs", "VmRSS", () -> {
            try (FloatBlob blobs = new FloatBlob(2)) {
                blobs.position(1).Reshape(new int[] {FLOATS});
                return blobs.mutable_cpu_data().put(values);
            }
        });
        assertFreed("MemoryData's samples", "VmRSS", () -> {
            try (FloatNet net = OnBestDevice.netOf("layer { name: 'm' type: 'MemoryData' top: 'x' top: 'label' "
                    + "memory_data_param { batch_size: 1 channels: 9 height: 1024 width: 1024 } }")) {
                FloatMemoryDataLayer layer = new FloatMemoryDataLayer(net.layer_by_name("m"));
                layer.Reset(values, new float[1], 1);
                net.Forward();
                return layer;
            }
        });
    }

    /** Closes while other threads repeat accesses, each of which must work until it throws. */
    private static void closeDuring(ExecutorService threads, Runnable close, Runnable... accesses) throws Exception {
        CountDownLatch running = new CountDownLatch(accesses.length);
        List<Future<?>> loops = new ArrayList<>();
        for (Runnable access : accesses) {
            loops.add(threads.submit(() -> {
                access.run();
                running.countDown();
                while (true) {
                    access.run();
                }
            }));
        }
        assertTrue(running.await(1, TimeUnit.MINUTES));
        close.run();
        for (Future<?> loop : loops) {
            Throwable cause = assertThrows(ExecutionException.class, () -> loop.get(1, TimeUnit.MINUTES)).getCause();
            assertEquals(IllegalStateException.class, cause.getClass(), cause.toString());
        }
        assertEquals(0, Ferrocaffe.liveHostBytes());
    }

    /** With more threads than cores, some are suspended within a read while its page is freed. */
    private static void closeDuringReads(int rounds, Consumer<FloatPointer> read) throws Exception {
        ExecutorService threads = Executors.newCachedThreadPool();
        float[] ones = new float[FEW_FLOATS];
        Arrays.fill(ones, 1);
        try {
            for (int round = 0; round < rounds; round++) {
                FloatBlob blob = new FloatBlob(new int[] {FEW_FLOATS});
                FloatPointer pointer = blob.mutable_cpu_data().put(ones);
                Runnable[] readers = new Runnable[6];
                Arrays.fill(readers, (Runnable) () -> read.accept(pointer));
                closeDuring(threads, blob::close, readers);
            }
        } finally {
            threads.shutdownNow();
        }
    }

    /** It takes enough rounds for the JIT, which may reorder loads. */
    static void closedDuringElementReads() throws Exception {
        closeDuringReads(100, pointer -> {
            for (int i = 0; i < FEW_FLOATS; i += 16) {
                assertEquals(1, pointer.get(i));
            }
        });
    }

    static void closedDuringPointerCopies() throws Exception {
        ThreadLocal<FloatPointer> copies = ThreadLocal.withInitial(() -> FloatView.of(new float[FEW_FLOATS]));
        closeDuringReads(20, pointer -> {
            FloatPointer copy = copies.get().put(pointer);
            assertEquals(1, copy.get(FEW_FLOATS - 4096));
        });
    }

    static void closedDuringAccess() throws Exception {
        ExecutorService threads = Executors.newCachedThreadPool();
        FloatBuffer ones = ones();
        float[] expected = new float[FLOATS];
        Arrays.fill(expected, 1);
        float[] copy = new float[FLOATS];
        try {
            for (int round = 0; round < 6; round++) {
                Net net = Net.parse(NET, Phase.TEST, Options.defaults());
                Blob x = net.blob("x");
                x.write(ones);
                closeDuring(threads, net::close, () -> x.write(ones), () -> {
                    x.readInto(FloatBuffer.wrap(copy));
                    assertTrue(Arrays.equals(expected, copy));
                });

                FloatBlob blob = new FloatBlob(new int[] {FLOATS});
                FloatPointer pointer = blob.mutable_cpu_data().put(expected);
                closeDuring(threads, blob::close, () -> {
                    for (int i = 0; i < FLOATS; i += 16) {
                        pointer.put(i, 1);
                    }
                }, () -> {
                    for (int i = 0; i < FLOATS; i += 16) {
                        assertEquals(1, pointer.get(i));
                    }
                });
            }
        } finally {
            threads.shutdownNow();
        }
    }

    @Test
    void rawViewsOutliveTheirBlob() {
        FloatBlob buffered = new FloatBlob(new int[] {FLOATS});
        FloatBuffer buffer = buffered.mutable_cpu_data().put(FLOATS - 1, 7).asBuffer();
        buffered.close();
        assertEquals(7, buffer.get(FLOATS - 1));

        FloatBlob blob = new FloatBlob(new int[] {FLOATS});
        FloatPointer cast = new FloatPointer(blob.mutable_cpu_data());
        blob.close();
        assertEquals(3, cast.put(FLOATS / 2, 3).get(FLOATS / 2));
    }

    @Test
    void aPointerKeepsWorkingWhenAnotherOwnerOfItsMemoryCloses() {
        try (FloatBlob borrower = new FloatBlob(new int[] {1 << 16})) {
            float[] values = new float[1 << 16];
            Arrays.fill(values, 5);
            try (FloatBlob owner = new FloatBlob(new int[] {1 << 16})) {
                owner.mutable_cpu_data().put(values);
                borrower.ShareData(owner);
            }
            assertArrayEquals(values, Checks.read(borrower.cpu_data()));
        }
    }
}
