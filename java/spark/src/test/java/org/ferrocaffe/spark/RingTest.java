package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.Random;
import org.apache.spark.SparkConf;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;

/** The all-reduce of CPUs, between threads. No cluster is needed. */
@Timeout(600)
class RingTest {
    private static final String HOST = "127.0.0.1";

    private static Ring[] rings(int size, int seconds) {
        Ring[] rings = new Ring[size];
        Arrays.setAll(rings, rank -> new Ring(HOST, seconds, () -> {}));
        return rings;
    }

    private static String[] offers(Ring[] rings) {
        return Arrays.stream(rings).map(Ring::offer).toArray(String[]::new);
    }

    private static void connect(Ring[] rings, String[] offers) {
        Background.inParallel(rings.length, rings.length, rank -> rings[rank].connect(rank, offers));
    }

    @Test
    void aClusterThatEncryptsItsTrafficGetsNoRing() {
        SparkConf settings = new SparkConf(false).set("spark.network.crypto.enabled", "false");
        AllReduce.checkUnencrypted(settings);
        settings.set("spark.network.crypto.enabled", "true");
        String message =
            assertThrows(IllegalStateException.class, () -> AllReduce.checkUnencrypted(settings)).getMessage();
        assertTrue(message.contains("spark.network.crypto.enabled") && message.contains("average"), message);
    }

    @Test
    void allGetTheSameMeanWhateverElseCallsThem() throws IOException {
        Random random = new Random(4);
        for (int size : new int[] {2, 3, 5}) {
            Ring[] rings = rings(size, 300);
            String[] offers = offers(rings);
            int port = Integer.parseInt(offers[0].split(" ")[1]);
            try (Socket silent = new Socket(HOST, port); Socket wrong = new Socket(HOST, port)) {
                wrong.getOutputStream().write(new byte[100]);
                connect(rings, offers);
                assertTrue(silent.isConnected());
            }
            // The last is more than the sockets' buffers hold.
            for (int length : new int[] {0, 1, size + 1, random.nextInt(1000), 3_000_001}) {
                float[][] values = new float[size][length];
                float[] mean = new float[length];
                for (float[] own : values) {
                    for (int index = 0; index < length; index++) {
                        own[index] = random.nextFloat();
                        mean[index] += own[index] / size;
                    }
                }
                Background.inParallel(size, size, rank -> {
                    ByteBuffer bytes = ByteBuffer.allocateDirect(length * Float.BYTES).order(ByteOrder.nativeOrder());
                    bytes.asFloatBuffer().put(values[rank]);
                    rings[rank].average(bytes);
                    bytes.asFloatBuffer().get(values[rank]);
                });
                assertArrayEquals(mean, values[0], 1e-6f);
                assertTrue(Arrays.stream(values).allMatch(own -> Arrays.equals(own, values[0])));
            }
            Arrays.stream(rings).forEach(Ring::close);
        }
    }

    @Test
    void aNeighbourThatLeavesOrStaysAwayIsAnError() {
        Ring[] pair = rings(2, 300);
        connect(pair, offers(pair));
        pair[1].close();
        assertThrows(UncheckedIOException.class, () -> pair[0].average(ByteBuffer.allocate(64)));
        pair[0].close();

        Ring[] absent = rings(2, 1);
        String[] offers = offers(absent);
        String message = assertThrows(UncheckedIOException.class, () -> absent[0].connect(0, offers)).getMessage();
        assertTrue(message.contains("timeout of 1 s"), message);
        Arrays.stream(absent).forEach(Ring::close);
    }
}
