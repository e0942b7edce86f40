package org.ferrocaffe.spark;

import java.io.Serializable;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.network.buffer.NioManagedBuffer;
import org.apache.spark.storage.BlockData;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManager;
import org.apache.spark.storage.BroadcastBlockId;
import org.apache.spark.storage.StorageLevel;
import org.apache.spark.util.io.ChunkedByteBuffer;
import scala.Option;
import scala.reflect.ClassTag$;

/**
 * A solver's state, as pieces of raw floats in Spark's block managers. A broadcast or a task's result would serialize
 * and compress them, which takes several times as long as sending them.
 *
 * <p>The pieces count as parts of an empty broadcast, so that Spark removes them everywhere with it.
 */
final class State implements Serializable, AutoCloseable {
    /** In floats. */
    static final int PIECE = 1 << 20;

    private static final long serialVersionUID = 1;
    /** Up to so many bytes of all workers together, a job to average them costs more than it saves. */
    private static final long DRIVER_BYTES = 32L << 20;
    private static final int DRIVER_THREADS = 4;

    private final transient Broadcast<?> owner;
    private final long ownerId;
    private final long length;
    private final String name;
    /** The same values, spread over the executors, or null. They spare the driver, but may get lost. */
    private State spread;

    /** It has no pieces yet. Closing it removes them, and those of the states that are named after it. */
    State(JavaSparkContext context, long length) {
        this(context.broadcast(0), length);
    }

    private State(Broadcast<?> owner, long length) {
        this(owner, owner.id(), length, "driver");
    }

    private State(Broadcast<?> owner, long ownerId, long length, String name) {
        this.owner = owner;
        this.ownerId = ownerId;
        this.length = length;
        this.name = name;
    }

    /** A new one of this length. */
    State blank(JavaSparkContext context) {
        return new State(context, length);
    }

    /** Another of this length, which goes with this one. */
    State named(String other) {
        return new State(null, ownerId, length, other);
    }

    int pieces() {
        return Math.toIntExact((length + PIECE - 1) / PIECE);
    }

    ByteBuffer allocate(int piece) {
        int floats = (int) Math.min(PIECE, length - (long) piece * PIECE);
        return ByteBuffer.allocate(floats * Float.BYTES).order(ByteOrder.LITTLE_ENDIAN);
    }

    private BlockId block(int piece) {
        return new BroadcastBlockId(ownerId, name + "_" + piece);
    }

    /** It stays in this JVM. */
    void put(int piece, ByteBuffer bytes) {
        if (!(Boolean) Catalyst.call(SparkEnv.get().blockManager(), "putBlockData", block(piece),
            new NioManagedBuffer(bytes), StorageLevel.MEMORY_AND_DISK_SER(), ClassTag$.MODULE$.apply(byte[].class))) {
            throw new IllegalStateException("Spark has no room for the solver's state, in memory or on disk");
        }
    }

    ByteBuffer require(int piece) {
        ByteBuffer bytes = local(piece);
        bytes = bytes == null && spread != null ? spread.get(piece) : bytes;
        bytes = bytes == null ? get(piece) : bytes;
        if (bytes == null) {
            throw new IllegalStateException("the solver's state cannot be fetched from the driver");
        }
        return bytes;
    }

    /** Null if it is lost. */
    private ByteBuffer get(int piece) {
        ByteBuffer here = local(piece);
        if (here != null) {
            return here;
        }
        Option<ChunkedByteBuffer> fetched = SparkEnv.get().blockManager().getRemoteBytes(block(piece));
        return fetched.isEmpty() ? null : fetched.get().toByteBuffer().order(ByteOrder.LITTLE_ENDIAN);
    }

    private ByteBuffer local(int piece) {
        BlockManager blocks = SparkEnv.get().blockManager();
        Option<BlockData> found = blocks.getLocalBytes(block(piece));
        if (found.isEmpty()) {
            return null;
        }
        try {
            // What is on disk may come mapped, and must not outlive its block.
            ByteBuffer bytes = found.get().toByteBuffer().duplicate();
            ByteBuffer own = bytes.isDirect() ? (ByteBuffer) allocate(piece).put(bytes).flip() : bytes;
            return own.order(ByteOrder.LITTLE_ENDIAN);
        } finally {
            blocks.releaseLock(block(piece), Option.empty());
        }
    }

    /**
     * Makes this the mean of others, for so many workers to read. Where that is much work, each executor averages some
     * of the pieces, and serves them later. The driver keeps all. Returns false if one of the others has been lost.
     */
    boolean average(JavaSparkContext context, List<State> states, int workers) {
        List<State> sources = states;
        if (workers > 1 && workers * length * Float.BYTES > DRIVER_BYTES) {
            State mean = named("mean");
            List<Integer> all = IntStream.range(0, pieces()).boxed().collect(Collectors.toList());
            if (context.parallelize(all, Math.min(workers, pieces())).map(piece -> mean.putMean(piece, states))
                .collect().contains(false)) {
                return false;
            }
            spread = mean;
            sources = Collections.singletonList(mean);
        }
        List<State> fetched = sources;
        AtomicBoolean isWhole = new AtomicBoolean(true);
        Background.inParallel(pieces(), DRIVER_THREADS, piece -> {
            if (isWhole.get() && !putMean(piece, fetched)) {
                isWhole.set(false);
            }
        });
        return isWhole.get();
    }

    private boolean putMean(int piece, List<State> states) {
        ByteBuffer mean = states.size() == 1 ? states.get(0).get(piece) : mean(piece, states);
        if (mean != null) {
            put(piece, mean);
        }
        return mean != null;
    }

    /** Null if a state is lost. The order of the sum is fixed, so its result is too. */
    private ByteBuffer mean(int piece, List<State> states) {
        ByteBuffer mean = allocate(piece);
        FloatBuffer sums = mean.asFloatBuffer();
        float share = 1f / states.size();
        // Runs that stay in the cache, since buffers are slow to read a float at a time.
        float[] sum = new float[1 << 12];
        float[] term = new float[sum.length];
        for (State state : states) {
            ByteBuffer bytes = state.get(piece);
            if (bytes == null) {
                return null;
            }
            FloatBuffer terms = bytes.asFloatBuffer();
            for (sums.rewind(); sums.hasRemaining();) {
                int count = Math.min(sum.length, sums.remaining());
                sums.duplicate().get(sum, 0, count);
                terms.get(term, 0, count);
                for (int index = 0; index < count; index++) {
                    sum[index] += term[index] * share;
                }
                sums.put(sum, 0, count);
            }
        }
        return mean;
    }

    @Override
    public void close() {
        owner.destroy();
    }
}
