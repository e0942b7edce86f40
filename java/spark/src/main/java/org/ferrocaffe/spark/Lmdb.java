package org.ferrocaffe.spark;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Collections;
import java.util.Iterator;
import java.util.NoSuchElementException;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.Path;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.function.MapPartitionsFunction;
import org.apache.spark.ml.image.ImageSchema;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.MetadataBuilder;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.util.SerializableConfiguration;
import org.apache.spark.util.TaskCompletionListener;
import org.ferrocaffe.FileException;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.Resource;

/**
 * Reads Caffe's LMDB as a DataFrame with the columns {@code key}, {@code data} and {@code label}.
 *
 * <p>The first record decides the type of {@code data}: binary for image files, Spark's image schema for raw pixels
 * with 1 or 3 channels, and else an array of floats.
 */
public final class Lmdb {
    /** In the metadata of {@code data}: the channels, height and width of the first record. */
    static final String SHAPE = "ferrocaffe.shape";

    private static final long PARTITION_BYTES = 128L << 20;

    private Lmdb() {}

    /** Reads with one partition for each 128 MiB, but at least as many as Spark's default parallelism. */
    public static Dataset<Row> read(SparkSession spark, String path) {
        long bySize = dataFile(spark, path).getLen() / PARTITION_BYTES + 1;
        return read(spark, path, (int) Math.max(bySize, spark.sparkContext().defaultParallelism()));
    }

    /**
     * Reads the LMDB in a folder, or its {@code data.mdb}. A local path must be the same on all executors. From any
     * other Hadoop path, the driver and each executor first copy the file to Spark's local folder.
     */
    public static Dataset<Row> read(SparkSession spark, String path, int partitions) {
        if (partitions < 1) {
            throw new IllegalArgumentException(partitions + " partitions; there must be at least one");
        }
        FileStatus status = dataFile(spark, path);
        String file = status.getPath().toString();
        String local = HadoopFiles.localName(status.getPath());
        SerializableConfiguration settings = new SerializableConfiguration(spark.sparkContext().hadoopConfiguration());
        DataType type;
        MetadataBuilder metadata = new MetadataBuilder();
        Copy first = local == null ? new Copy(file, settings) : null;
        try (Resource all = DataOps.get().part(first == null ? local : first.name, 0, 1)) {
            byte[] sample = DataOps.get().nextSample(all);
            type = sample.length == 0 ? DataTypes.BinaryType : new Sample(sample).type();
            int[] shape = DataOps.get().firstShape(first == null ? local : first.name);
            if (shape.length > 0) {
                metadata.putLongArray(SHAPE, Arrays.stream(shape).asLongStream().toArray());
            }
        } finally {
            if (first != null) {
                first.close();
            }
        }
        String key = file + " " + status.getModificationTime() + " " + status.getLen();
        MapPartitionsFunction<Long, Row> read = part -> !part.hasNext() ? Collections.emptyIterator() : new Rows(
            local != null ? local : Residents.borrow(key, Copy.class, () -> new Copy(file, settings)).name,
            part.next().intValue(), partitions, type);
        StructType schema = new StructType().add("key", DataTypes.StringType, false)
            .add("data", type, false, metadata.build()).add("label", DataTypes.IntegerType, false);
        return Frames.map(spark.range(0, partitions, 1, partitions), read, schema);
    }

    private static FileStatus dataFile(SparkSession spark, String name) {
        return new HadoopFiles(spark.sparkContext().hadoopConfiguration()).with("open", name, (files, path) -> {
            FileStatus status = files.getFileStatus(path);
            return status.isDirectory() ? files.getFileStatus(new Path(path, "data.mdb")) : status;
        });
    }

    private static final class Copy implements Residents.Resident {
        private final HadoopFiles.Scratch folder = new HadoopFiles.Scratch();
        private final String name;

        Copy(String file, SerializableConfiguration settings) {
            try {
                name = new HadoopFiles(settings.value()).download(file, folder);
            } catch (RuntimeException e) {
                folder.close();
                throw e;
            }
        }

        @Override
        public void close() {
            folder.close();
        }
    }

    private static final class Rows implements Iterator<Row> {
        private final Resource part;
        private final DataType type;
        private byte[] next;

        Rows(String file, int index, int parts, DataType type) {
            this.type = type;
            part = DataOps.get().part(file, index, parts);
            TaskContext.get().addTaskCompletionListener((TaskCompletionListener) task -> part.close());
            next = DataOps.get().nextSample(part);
        }

        @Override
        public boolean hasNext() {
            return next.length > 0;
        }

        @Override
        public Row next() {
            if (!hasNext()) {
                throw new NoSuchElementException();
            }
            Sample sample = new Sample(next);
            if (!sample.type().equals(type)) {
                throw new FileException("the record \"" + sample.key + "\" holds " + sample.type().simpleString()
                    + ", but the LMDB's first holds " + type.simpleString());
            }
            next = DataOps.get().nextSample(part);
            return RowFactory.create(sample.key, sample.data(), sample.label);
        }
    }

    /** What {@link DataOps#nextSample} returns. */
    private static final class Sample {
        private static final int PIXELS = 0;
        private static final int FILE = 2;
        private static final DataType FLOATS = DataTypes.createArrayType(DataTypes.FloatType, false);

        private final ByteBuffer values;
        private final int form;
        private final int label;
        private final int channels;
        private final int height;
        private final int width;
        private final String key;

        Sample(byte[] packed) {
            values = ByteBuffer.wrap(packed).order(ByteOrder.LITTLE_ENDIAN);
            form = values.getInt();
            label = values.getInt();
            channels = values.getInt();
            height = values.getInt();
            width = values.getInt();
            byte[] name = new byte[values.getInt()];
            values.get(name);
            key = new String(name, StandardCharsets.UTF_8);
        }

        DataType type() {
            return form == FILE ? DataTypes.BinaryType
                : form == PIXELS && (channels == 1 || channels == 3) ? ImageSchema.columnSchema() : FLOATS;
        }

        Object data() {
            if (type() == FLOATS) {
                float[] floats = new float[channels * height * width];
                for (int index = 0; index < floats.length; index++) {
                    floats[index] = form == PIXELS ? values.get() & 0xff : values.getFloat();
                }
                return floats;
            }
            byte[] bytes = new byte[values.remaining()];
            if (form == FILE) {
                values.get(bytes);
                return bytes;
            }
            // Caffe stores one channel after another, and Spark one pixel after another.
            for (int channel = 0; channel < channels; channel++) {
                for (int at = channel; at < bytes.length; at += channels) {
                    bytes[at] = values.get();
                }
            }
            return RowFactory.create(key, height, width, channels, ImageSchema.javaOcvTypes().get("CV_8UC" + channels),
                bytes);
        }
    }
}
