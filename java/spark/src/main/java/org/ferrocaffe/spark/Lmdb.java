package org.ferrocaffe.spark;

import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;

/**
 * Reads Caffe's LMDB as a DataFrame with the columns {@code key}, {@code data} and {@code label}.
 *
 * <p>The first record decides the type of {@code data}: binary for image files, Spark's image schema for raw pixels
 * with 1 or 3 channels, and else an array of floats.
 */
public final class Lmdb {
    private Lmdb() {}

    /** Reads with one partition for each 128 MiB, but at least as many as Spark's default parallelism. */
    public static Dataset<Row> read(SparkSession spark, String path) {
        return spark.baseRelationToDataFrame(new LmdbRelation(spark, path, null));
    }

    /**
     * Reads the LMDB in a folder, or its {@code data.mdb}. A local path must be the same on all executors. From any
     * other Hadoop path, the driver and each executor first copy the file to Spark's local folder.
     */
    public static Dataset<Row> read(SparkSession spark, String path, int partitions) {
        return spark.baseRelationToDataFrame(new LmdbRelation(spark, path, partitions));
    }
}
