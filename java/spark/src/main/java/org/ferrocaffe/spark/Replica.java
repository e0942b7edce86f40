package org.ferrocaffe.spark;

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

/** A solver whose whole state comes and goes as one array: the weights, BatchNorm's statistics, and the history. */
final class Replica implements Residents.Resident {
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

    float[] state() {
        float[] state = new float[blobs.stream().mapToInt(NativeBlob::count).reduce(0, Math::addExact)];
        int start = 0;
        for (NativeBlob blob : blobs) {
            blob.host(NativeBlob.Part.DATA, false).get(0, state, start, blob.count());
            start += blob.count();
        }
        return state;
    }

    void setState(float[] state, int iteration, long seed) {
        int start = 0;
        for (NativeBlob blob : blobs) {
            blob.host(NativeBlob.Part.DATA, true).put(0, state, start, blob.count());
            start += blob.count();
        }
        ClusterOps.get().seek(solver, iteration, seed);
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
