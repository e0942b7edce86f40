package org.ferrocaffe.spark;

import java.util.Arrays;
import org.apache.spark.api.java.function.MapPartitionsFunction;
import org.apache.spark.sql.Column;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Encoders;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.functions;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;

/** Makes DataFrames. */
final class Frames {
    private Frames() {}

    /** {@code mapPartitions} that keeps the columns' metadata, which Spark's encoder drops and later stages need. */
    static <T> Dataset<Row> map(Dataset<T> source, MapPartitionsFunction<T, Row> function, StructType schema) {
        StructField[] fields = schema.fields();
        // Columns go by position, since names may repeat or hold dots.
        String[] positions = new String[fields.length];
        Arrays.setAll(positions, index -> "c" + index);
        Column[] columns = new Column[fields.length];
        Arrays.setAll(columns,
            index -> functions.col(positions[index]).as(fields[index].name(), fields[index].metadata()));
        // With nothing in between, Spark would hand a following typed step our float[] where it expects a Seq.
        Column always = functions.spark_partition_id().geq(0);
        return source.mapPartitions(function, Encoders.row(schema)).toDF(positions).filter(always).select(columns);
    }
}
