package org.ferrocaffe.spark;

import java.io.Serializable;
import java.util.Collections;
import java.util.Map;
import java.util.Objects;
import org.apache.spark.HashPartitioner;
import org.apache.spark.Partition;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.catalyst.expressions.XXH64;
import org.apache.spark.storage.StorageLevel;
import org.apache.spark.unsafe.Platform;
import scala.Tuple2;
import scala.collection.Iterator;
import scala.collection.JavaConverters;
import scala.reflect.ClassTag$;

/**
 * Rows dealt out in turn, whatever their partitions were: one {@link Shard} for each worker.
 *
 * <p>A shard stays in its executor, and tasks prefer to go there. Anywhere else it is made again from the shuffle.
 */
final class Shards extends RDD<Shard> {
    private static final long serialVersionUID = 1;

    private final RDD<Tuple2<Long, byte[]>> dealt;
    private final String key;
    private final long rows;
    private final int workers;
    /** Where each worker last ran. The driver updates it. */
    private final transient Map<Integer, String> homes;

    private Shards(RDD<Tuple2<Long, byte[]>> dealt, String key, long rows, int workers, Map<Integer, String> homes) {
        super(dealt, ClassTag$.MODULE$.apply(Shard.class));
        this.dealt = dealt;
        this.key = key;
        this.rows = rows;
        this.workers = workers;
        this.homes = homes;
    }

    /** The valid rows as records, kept on disk: they are counted, numbered and dealt, but decoded only once. */
    static JavaRDD<byte[]> records(Dataset<Row> rows, Feed feed) {
        return rows.queryExecution().toRdd().toJavaRDD().map(row -> {
            byte[] record = new byte[feed.recordBytes];
            return feed.pack(row, feed.columns, record) ? record : null;
        }).filter(Objects::nonNull).persist(StorageLevel.DISK_ONLY());
    }

    /** How many records there are, and a hash of them that their order and their partitions do not change. */
    static final class Census implements Serializable {
        private static final long serialVersionUID = 1;

        long rows;
        long hash;

        static Census of(JavaRDD<byte[]> records) {
            return records.aggregate(new Census(),
                (sum, bytes) -> sum.add(1, XXH64.hashUnsafeBytes(bytes, Platform.BYTE_ARRAY_OFFSET, bytes.length, 0)),
                (sum, other) -> sum.add(other.rows, other.hash));
        }

        private Census add(long moreRows, long theirHash) {
            rows += moreRows;
            hash += theirHash;
            return this;
        }
    }

    static JavaRDD<Shard> deal(JavaRDD<byte[]> records, long rows, int workers, String key,
        Map<Integer, String> homes) {
        return new Shards(records.zipWithIndex().mapToPair(Tuple2::swap).partitionBy(new InTurn(workers)).rdd(), key,
            rows, workers, homes).toJavaRDD();
    }

    private static final class InTurn extends HashPartitioner {
        private static final long serialVersionUID = 1;

        InTurn(int workers) {
            super(workers);
        }

        @Override
        public int getPartition(Object index) {
            return (int) ((Long) index % numPartitions());
        }
    }

    @Override
    public Partition[] getPartitions() {
        return dealt.partitions();
    }

    @Override
    public Iterator<Shard> compute(Partition split, TaskContext task) {
        int size = Math.toIntExact((rows + workers - 1 - split.index()) / workers);
        try {
            Shard shard = Residents.borrow(key + " " + split.index(), Shard.class,
                () -> new Shard(dealt.iterator(split, task), size, workers));
            return JavaConverters.asScalaIterator(Collections.singleton(shard).iterator());
        } catch (Exception e) {
            AllReduce.excuse(task);
            throw e;
        }
    }

    /** This return type is Scala 2.13's, and the compiler adds a bridge with 2.12's. */
    @Override
    public scala.collection.immutable.Seq<String> getPreferredLocations(Partition split) {
        String home = homes.get(split.index());
        return Catalyst.seq(home == null ? Collections.<String>emptyList() : Collections.singletonList(home));
    }
}
