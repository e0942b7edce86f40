package org.ferrocaffe.spark;

import org.apache.spark.sql.SQLContext;
import org.apache.spark.sql.sources.BaseRelation;
import org.apache.spark.sql.sources.DataSourceRegister;
import org.apache.spark.sql.sources.RelationProvider;
import scala.Option;
import scala.collection.immutable.Map;

/** The data source {@code caffe-lmdb}, which reads as {@link Lmdb} does. Its one option is {@code partitions}. */
public final class LmdbSource implements DataSourceRegister, RelationProvider {
    /** For Spark, which finds it by its short name. */
    public LmdbSource() {}

    @Override
    public String shortName() {
        return "caffe-lmdb";
    }

    @Override
    public BaseRelation createRelation(SQLContext context, Map<String, String> options) {
        Option<String> path = options.get("path");
        if (path.isEmpty()) {
            throw new IllegalArgumentException("caffe-lmdb needs the path of one LMDB");
        }
        Option<String> partitions = options.get("partitions");
        if (partitions.isDefined() && !partitions.get().matches("-?\\d{1,9}")) {
            throw new IllegalArgumentException("the option partitions is '" + partitions.get() + "', not a number");
        }
        return new LmdbRelation(context.sparkSession(), path.get(),
            partitions.isDefined() ? Integer.valueOf(partitions.get()) : null);
    }
}
