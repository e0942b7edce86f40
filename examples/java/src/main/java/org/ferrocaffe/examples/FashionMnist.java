package org.ferrocaffe.examples;

import java.io.DataInputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.zip.GZIPInputStream;
import org.ferrocaffe.Blob;
import org.ferrocaffe.Net;

/** One split of Fashion-MNIST, read from its gzipped IDX files and served in order, batch after batch. */
final class FashionMnist {
    private static final int PIXELS = 28 * 28;
    private static final int LARGEST_FILE = 1 << 28;
    private static final int UNSIGNED_BYTES = 0x0800;

    private final byte[] images;
    private final byte[] labels;
    private float[] batchImages = {};
    private float[] batchLabels = {};
    private int next;

    /** The split is {@code train} or {@code t10k}. */
    FashionMnist(Path folder, String split) throws IOException {
        images = readIdx(folder.resolve(split + "-images-idx3-ubyte.gz"), 3);
        labels = readIdx(folder.resolve(split + "-labels-idx1-ubyte.gz"), 1);
        if (images.length != (long) labels.length * PIXELS) {
            throw new IOException(folder + " does not hold one 28x28 image for each label of " + split);
        }
    }

    private static byte[] readIdx(Path file, int axes) throws IOException {
        try (DataInputStream in = new DataInputStream(new GZIPInputStream(Files.newInputStream(file), 1 << 16))) {
            if (in.readInt() != (UNSIGNED_BYTES | axes)) {
                throw new IOException(file + " is not an IDX file of bytes with " + axes + " axes");
            }
            long size = 1;
            for (int axis = 0; axis < axes; axis++) {
                size *= in.readInt();
                if (size <= 0 || size > LARGEST_FILE) {
                    throw new IOException(file + " declares an impossible size");
                }
            }
            byte[] values = new byte[(int) size];
            in.readFully(values);
            return values;
        }
    }

    int size() {
        return labels.length;
    }

    byte[] pixels(int index) {
        return Arrays.copyOfRange(images, index * PIXELS, (index + 1) * PIXELS);
    }

    int label(int index) {
        return labels[index];
    }

    /** Writes the next batch into the net's inputs, with pixels scaled to [0, 1). */
    void feed(Net net) {
        Blob label = net.blob("label");
        int batch = label.size();
        if (batchLabels.length != batch) {
            batchImages = new float[batch * PIXELS];
            batchLabels = new float[batch];
        }
        for (int item = 0; item < batch; item++) {
            for (int pixel = 0; pixel < PIXELS; pixel++) {
                batchImages[item * PIXELS + pixel] = (images[next * PIXELS + pixel] & 0xFF) / 256f;
            }
            batchLabels[item] = labels[next];
            next = (next + 1) % size();
        }
        net.blob("data").write(batchImages);
        label.write(batchLabels);
    }
}
