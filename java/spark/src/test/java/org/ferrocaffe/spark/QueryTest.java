package org.ferrocaffe.spark;

import static org.ferrocaffe.spark.Cluster.SPARK;
import static org.ferrocaffe.spark.Cluster.assertFails;
import static org.ferrocaffe.spark.Cluster.assertFailsOnDriver;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.nio.file.Paths;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/** A model among the other parts of a query. */
@Timeout(600)
class QueryTest {
    /** {@code sum} adds up a row, and {@code rows} tells how many were in its batch. */
    private static final String NET = "layer { name: 'in' type: 'Input' top: 'x' "
        + "input_param { shape { dim: [1, 2] } } } "
        + "layer { name: 'sum' type: 'InnerProduct' bottom: 'x' top: 'sum' "
        + "inner_product_param { num_output: 1 weight_filler { value: 1 } } } "
        + "layer { name: 'zero' type: 'Power' bottom: 'sum' top: 'zero' power_param { scale: 0 } } "
        + "layer { name: 'share' type: 'Softmax' bottom: 'zero' top: 'share' softmax_param { axis: 0 } } "
        + "layer { name: 'rows' type: 'Power' bottom: 'share' top: 'rows' power_param { power: -1 } }";

    /** Row 3 is broken. */
    private final Dataset<Row> rows =
        SPARK.range(0, 9, 1, 1).selectExpr("id", "if(id = 3, array(0f), array(float(id), 1f)) as x");

    private static CaffeModel model(String... outputs) {
        return CaffeModel.fromBytes(NET.getBytes(StandardCharsets.UTF_8),
            Net.parse(NET, Phase.TEST, Options.defaults()).weightsAsBytes()).setDevice(Cluster.DEVICE)
            .setOutputCols(outputs).setOutputType("array").setBatchSize(4);
    }

    /** It must have so many passes in batches, and give these values. */
    private static void assertQuery(int passes, String expected, Dataset<Row> query) {
        String plan = query.queryExecution().optimizedPlan().toString();
        assertEquals(passes, plan.split("MapPartitions caffe", -1).length - 1, plan);
        assertEquals(expected, query.collectAsList().toString().replaceAll("[\\[\\] ]", ""), plan);
    }

    @Test
    void aLaterFilterComesBeforeTheBatchesAreMade() {
        Dataset<Row> scored = model("sum", "rows").transform(rows);
        assertFails(scored::collect, "1 values", "The row: [3");
        assertQuery(1, "4,4,4,4,4,4,4,4", scored.filter("id != 3").selectExpr("int(round(rows[0]))"));
        assertQuery(1, "7,8.0,8,9.0", scored.filter("sum[0] > 7 and id != 3").selectExpr("id", "sum[0]"));
        assertQuery(1, "2.0", scored.filter(rows.col("id").equalTo(1)).selectExpr("sum[0]"));
    }

    @Test
    void whatIsNotSelectedIsNeitherScoredNorRead(@TempDir Path folder) {
        rows.write().mode("overwrite").parquet(folder.toString());
        Dataset<Row> first = model("sum").transform(SPARK.read().parquet(folder.toString()));
        Dataset<Row> both = model("rows").transform(first);
        assertQuery(0, "36", both.selectExpr("sum(id)"));
        String scan = both.select("id").queryExecution().executedPlan().toString();
        assertTrue(scan.contains("ReadSchema: struct<id:bigint>"), scan);
        assertEquals(9, both.count());
        assertQuery(1, "1.0", both.filter("id = 0").selectExpr("sum[0]"));
        assertQuery(1, "8", model("sum").setHandleInvalid("skip").transform(rows).selectExpr("count(*)"));
    }

    @Test
    void aScoredFrameJoinsItselfAndIsCached() {
        Dataset<Row> scored = model("sum").transform(rows.filter("id > 5"));
        assertQuery(2, "6,7,7,8", scored.as("a").join(scored.as("b")).where("a.sum[0] + 1 = b.sum[0]")
            .selectExpr("a.id as low", "b.id").orderBy("low"));
        Dataset<Row> cached = scored.cache();
        try {
            assertEquals(3, cached.count());
            String plan = scored.filter("id = 7").queryExecution().executedPlan().toString();
            assertTrue(plan.contains("InMemoryTableScan"), plan);
        } finally {
            cached.unpersist();
        }
    }

    @Test
    void aRegisteredModelScoresInBatchesAndOnlyTheRowsThatReachIt() {
        rows.createOrReplaceTempView("given");
        model("sum").registerFunction(SPARK, "total");
        model("sum", "rows").setPredictionCol("value").registerFunction(SPARK, "facts");
        assertQuery(1, "8.0,9.0", SPARK.sql("select total(x)[0] from given where total(x)[0] > 7 and id != 3"));
        assertQuery(1, "4.0,41.0",
            SPARK.sql("select round(min(facts(x).rows[0])), sum(facts(x).value) from given where id != 3"));
        assertQuery(1, "8,7", SPARK.sql("select id from given where id > 6 order by total(x)[0] desc"));
        assertQuery(0, "3.0,null", SPARK.sql("select if(id = 3, null, total(x)[0]) from given where id in (2, 3)"));
        assertQuery(1, "3.5", SPARK.sql("select total(array(a, 1.5))[0] from values (2) as t(a)"));
        assertQuery(1, "5.0", SPARK.sql("select total(array(2, 3))[0]"));
        assertFailsOnDriver(() -> SPARK.sql("select total(x, x) from given"), "[x]", "given 2");
        assertFailsOnDriver(() -> SPARK.sql("select total('x')"), "string");
    }

    @Test
    void anLmdbIsADataSource() {
        String path = Paths.get("tests/data/conformance/formats/lmdb_raw/db").toAbsolutePath().toString();
        Dataset<Row> records = SPARK.read().format("caffe-lmdb").option("Partitions", 3).load(path);
        assertEquals(3, records.rdd().getNumPartitions());
        assertEquals(Lmdb.read(SPARK, path).schema(), records.schema());
        assertTrue(records.schema().apply("data").metadata().contains(LmdbRelation.SHAPE));
        assertFalse(records.isEmpty());
        SPARK.sql("create or replace temporary view records using `caffe-lmdb` options (path '" + path + "')");
        assertEquals(Lmdb.read(SPARK, path).select("label", "key").collectAsList(),
            SPARK.sql("select label, key from records").collectAsList());
        assertFailsOnDriver(() -> SPARK.read().format("caffe-lmdb").load(), "path");
        assertFailsOnDriver(() -> SPARK.read().format("caffe-lmdb").option("partitions", "a").load(path), "'a'");
    }
}
