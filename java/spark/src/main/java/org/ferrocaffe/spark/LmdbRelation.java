package org.ferrocaffe.spark;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Iterator;
import java.util.NoSuchElementException;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.Path;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.api.java.function.FlatMapFunction;
import org.apache.spark.ml.image.ImageSchema;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SQLContext;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeArrayData;
import org.apache.spark.sql.sources.BaseRelation;
import org.apache.spark.sql.sources.PrunedScan;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.MetadataBuilder;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.unsafe.types.UTF8String;
import org.apache.spark.util.SerializableConfiguration;
import org.apache.spark.util.TaskCompletionListener;
import org.ferrocaffe.FileException;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.Resource;

/** An LMDB as a table. */
final class LmdbRelation extends BaseRelation implements PrunedScan {
    /** In the metadata of {@code data}: the channels, height and width of the first record. */
    static final String SHAPE = "ferrocaffe.shape";

    private static final long PARTITION_BYTES = 128L << 20;

    private final SparkSession spark;
    private final SerializableConfiguration configuration;
    private final FileStatus status;
    private final int partitions;
    private final StructType schema;

    /** Without a number of partitions, the file's size decides. */
    LmdbRelation(SparkSession spark, String name, Integer partitions) {
        if (partitions != null && partitions < 1) {
            throw new IllegalArgumentException(partitions + " partitions; there must be at least one");
        }
        this.spark = spark;
        HadoopFiles hadoop = HadoopFiles.of(spark);
        configuration = new SerializableConfiguration(hadoop.configuration);
        status = hadoop.with("open", name, (files, path) -> {
            FileStatus given = files.getFileStatus(path);
            return given.isDirectory() ? files.getFileStatus(new Path(path, "data.mdb")) : given;
        });
        this.partitions = partitions != null ? partitions
            : (int) Math.max(status.getLen() / PARTITION_BYTES + 1, spark.sparkContext().defaultParallelism());
        String local = HadoopFiles.localName(status.getPath());
        Copy copy = local == null ? new Copy(status.getPath().toString(), configuration) : null;
        try {
            schema = schemaOf(copy == null ? local : copy.name);
        } finally {
            if (copy != null) {
                copy.close();
            }
        }
    }

    private static StructType schemaOf(String file) {
        try (Resource all = DataOps.get().part(file, 0, 1)) {
            byte[] sample = DataOps.get().nextSample(all);
            DataType type = sample.length == 0 ? DataTypes.BinaryType : new Sample(sample).type();
            int[] shape = DataOps.get().firstShape(file);
            MetadataBuilder metadata = new MetadataBuilder();
            if (shape.length > 0) {
                metadata.putLongArray(SHAPE, Arrays.stream(shape).asLongStream().toArray());
            }
            return new StructType().add("key", DataTypes.StringType, false).add("data", type, false, metadata.build())
                .add("label", DataTypes.IntegerType, false);
        }
    }

    @Override
    public SQLContext sqlContext() {
        return spark.sqlContext();
    }

    @Override
    public StructType schema() {
        return schema;
    }

    @Override
    public long sizeInBytes() {
        return status.getLen();
    }

    /** The scan's rows are internal ones. */
    @Override
    public boolean needConversion() {
        return false;
    }

    @Override
    @SuppressWarnings("unchecked")
    public RDD<Row> buildScan(String[] columns) {
        String file = status.getPath().toString();
        String local = HadoopFiles.localName(status.getPath());
        String key = file + " " + status.getModificationTime() + " " + status.getLen();
        SerializableConfiguration settings = local == null ? configuration : null;
        DataType type = schema.apply("data").dataType();
        int parts = partitions;
        FlatMapFunction<Integer, InternalRow> read = part -> new Rows(
            local != null ? local : Residents.borrow(key, Copy.class, () -> new Copy(file, settings)).name, part, parts,
            type, columns);
        return (RDD<Row>) (RDD<?>) JavaSparkContext.fromSparkContext(spark.sparkContext())
            .parallelize(IntStream.range(0, parts).boxed().collect(Collectors.toList()), parts).flatMap(read).rdd();
    }

    @Override
    public String toString() {
        return "LMDB " + status.getPath();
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

    private static final class Rows implements Iterator<InternalRow> {
        private final Resource part;
        private final DataType type;
        private final String[] columns;
        private byte[] next;

        Rows(String file, int index, int parts, DataType type, String[] columns) {
            this.type = type;
            this.columns = columns;
            part = DataOps.get().part(file, index, parts);
            TaskContext.get().addTaskCompletionListener((TaskCompletionListener) task -> part.close());
            next = DataOps.get().nextSample(part);
        }

        @Override
        public boolean hasNext() {
            return next.length > 0;
        }

        @Override
        public InternalRow next() {
            if (!hasNext()) {
                throw new NoSuchElementException();
            }
            Sample sample = new Sample(next);
            if (!sample.type().equals(type)) {
                throw new FileException("the record \"" + sample.key + "\" holds " + sample.type().simpleString()
                    + ", but the LMDB's first holds " + type.simpleString());
            }
            next = DataOps.get().nextSample(part);
            return new GenericInternalRow(Arrays.stream(columns).map(column -> "data".equals(column) ? sample.data()
                : "key".equals(column) ? UTF8String.fromString(sample.key) : sample.label).toArray());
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
                return UnsafeArrayData.fromPrimitiveArray(floats);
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
            return new GenericInternalRow(new Object[] {UTF8String.fromString(key), height, width, channels,
                ImageSchema.javaOcvTypes().get("CV_8UC" + channels), bytes});
        }
    }
}
