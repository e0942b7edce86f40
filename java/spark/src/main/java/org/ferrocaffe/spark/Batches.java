package org.ferrocaffe.spark;

import java.util.Arrays;
import java.util.SplittableRandom;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.function.IntFunction;
import java.util.stream.IntStream;

/**
 * A worker's training batches, made one ahead on threads of their own. Each is a function of its number and the seed,
 * so a round gives the same result wherever and however often it runs.
 */
final class Batches implements AutoCloseable {
    private final Shard shard;
    private final Feed feed;
    private final boolean shuffles;
    private final long seed;
    private final long end;
    private final float[][][] buffers;
    private final int threads;
    private final ExecutorService makers;
    private CompletableFuture<float[][]> coming;
    private long number;
    private long epoch = -1;
    private int[] order;

    Batches(Shard shard, Feed feed, boolean shuffles, long seed, long first, long end, int threads) {
        this.shard = shard;
        this.feed = feed;
        this.shuffles = shuffles;
        this.seed = seed;
        this.end = end;
        this.threads = threads;
        makers = Executors.newFixedThreadPool(threads, work -> Background.thread("ferrocaffe-batches", work));
        number = first;
        buffers = new float[][][] {feed.newBatch(feed.shapes[0][0]), feed.newBatch(feed.shapes[0][0])};
        coming = start(first);
    }

    /** A seed for each pair of a seed and a number. */
    static long derive(long seed, long number) {
        return new SplittableRandom(new SplittableRandom(seed).nextLong() + number).nextLong();
    }

    /** It is valid until the next call. */
    float[][] next() {
        float[][] batch = coming.join();
        coming = ++number < end ? start(number) : null;
        return batch;
    }

    private CompletableFuture<float[][]> start(long which) {
        int[] rows = new int[feed.shapes[0][0]];
        Arrays.setAll(rows, row -> rowAt(which * rows.length + row));
        float[][] batch = buffers[(int) (which % 2)];
        IntFunction<CompletableFuture<Void>> share = first -> CompletableFuture.runAsync(() -> {
            byte[] record = new byte[feed.recordBytes];
            for (int row = first; row < rows.length; row += threads) {
                shard.read(rows[row], record);
                feed.unpack(record, batch, row, new SplittableRandom(derive(seed, which * rows.length + row)));
            }
        }, makers);
        return CompletableFuture.allOf(IntStream.range(0, threads).mapToObj(share).toArray(CompletableFuture<?>[]::new))
            .thenApply(done -> batch);
    }

    private int rowAt(long position) {
        int index = (int) (position % shard.size);
        if (shuffles && epoch != position / shard.size) {
            epoch = position / shard.size;
            order = IntStream.range(0, shard.size).toArray();
            SplittableRandom random = new SplittableRandom(derive(~seed, epoch));
            for (int last = order.length - 1; last > 0; last--) {
                int drawn = random.nextInt(last + 1);
                int moved = order[drawn];
                order[drawn] = order[last];
                order[last] = moved;
            }
        }
        return shuffles ? order[index] : index;
    }

    @Override
    public void close() {
        makers.shutdown();
    }
}
