package org.ferrocaffe.spark;

import java.io.IOException;
import java.io.RandomAccessFile;
import java.io.UncheckedIOException;
import scala.Tuple2;
import scala.collection.Iterator;

/** One worker's records, in a local file, so that they can be read in any order and take no heap. */
final class Shard implements Residents.Resident {
    final int size;

    private final RandomAccessFile file;

    /** Of all records, numbered from 0, it gets every {@code stride}th. */
    Shard(Iterator<Tuple2<Long, byte[]>> records, int size, int stride) {
        this.size = size;
        // The file has no name once this ends, so not even a killed executor leaves it behind.
        try (HadoopFiles.Scratch folder = new HadoopFiles.Scratch()) {
            file = new RandomAccessFile(folder.path.resolve("records").toFile(), "rw");
        } catch (IOException e) {
            throw HadoopFiles.failure("make", "a file for a worker's rows", e);
        }
        boolean isFilled = false;
        try {
            fill(records, stride);
            isFilled = true;
        } catch (IOException e) {
            throw HadoopFiles.failure("store", size + " rows in Spark's local folder", e);
        } finally {
            if (!isFilled) {
                close();
            }
        }
    }

    private void fill(Iterator<Tuple2<Long, byte[]>> records, int stride) throws IOException {
        long count = 0;
        long end = 0;
        for (; records.hasNext(); count++) {
            Tuple2<Long, byte[]> record = records.next();
            end = Math.max(end, record._1() / stride + 1);
            file.seek(record._1() / stride * record._2().length);
            file.write(record._2());
        }
        if (count != size || end != size) {
            throw new IllegalStateException("the DataFrame gave other rows when Spark computed it again; checkpoint it "
                + "before training");
        }
    }

    synchronized void read(int index, byte[] record) {
        try {
            file.seek((long) index * record.length);
            file.readFully(record);
        } catch (IOException e) {
            throw HadoopFiles.failure("read", "a worker's rows", e);
        }
    }

    @Override
    public void close() {
        try {
            file.close();
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }
}
