package org.ferrocaffe.spark;

import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.ferrocaffe.internal.ClusterOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.NetOps;
import org.ferrocaffe.internal.Services;
import org.ferrocaffe.internal.SolverOps;

/** A solver whose whole state comes and goes in pieces: the weights, BatchNorm's statistics, and the history. */
final class Replica implements AutoCloseable {
    final NativeSolver solver;

    private final List<NativeBlob> blobs = new ArrayList<>();
    private final NativeOptions options;
    private NativeNet testNet;

    Replica(byte[] definition, NativeOptions options) {
        this.options = options;
        solver = NativeSolver.create(definition, options);
        Arrays.stream(NetOps.get().learnableIndices(solver.net())).mapToObj(solver.net().params()::get)
            .forEach(blobs::add);
        blobs.addAll(SolverOps.get().history(solver));
    }

    /** The floats in the state. */
    long length() {
        return blobs.stream().mapToLong(NativeBlob::count).sum();
    }

    void save(State state) {
        for (int piece = 0; piece < state.pieces(); piece++) {
            ByteBuffer bytes = state.allocate(piece);
            copy(piece, bytes.asFloatBuffer(), false);
            state.put(piece, bytes);
        }
    }

    void load(State state, int iteration, long seed) {
        for (int piece = 0; piece < state.pieces(); piece++) {
            copy(piece, state.require(piece).asFloatBuffer(), true);
        }
        ClusterOps.get().seek(solver, iteration, seed);
    }

    /** Between a piece and the blobs that it overlaps. */
    private void copy(int piece, FloatBuffer values, boolean toBlobs) {
        long skipped = (long) piece * State.PIECE;
        for (int index = 0; values.position() < values.capacity(); index++) {
            NativeBlob blob = blobs.get(index);
            int count = blob.count();
            if (skipped < count) {
                values.limit((int) Math.min(values.capacity(), values.position() + count - skipped));
                if (toBlobs) {
                    blob.host(NativeBlob.Part.DATA, true).put((int) skipped, values.slice());
                } else {
                    blob.host(NativeBlob.Part.DATA, false).get((int) skipped, values.slice());
                }
                values.position(values.limit());
            }
            skipped = Math.max(0, skipped - count);
        }
    }

    /** It shares the solver's weights. */
    NativeNet testNet(byte[] definition) {
        if (testNet == null) {
            testNet = NativeNet.create(Services.get().withoutFillers(definition), options);
        }
        testNet.shareWeightsWith(solver.net());
        return testNet;
    }

    /** Writes the first rows of a batch into a net's inputs. */
    static void write(NativeNet net, Feed feed, float[][] batch, int rows) {
        for (int input = 0; input < batch.length; input++) {
            NativeBlob blob = net.blobs().get(net.blobNames().indexOf(feed.blobs[input]));
            blob.reshape(Outline.withRows(feed.shapes[input], rows));
            blob.host(NativeBlob.Part.DATA, true).put(0, batch[input], 0, rows * feed.itemCount(input));
        }
    }

    @Override
    public void close() {
        if (testNet != null) {
            testNet.close();
        }
        solver.close();
    }
}
