package org.ferrocaffe.spark;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Function;
import org.apache.spark.sql.Column;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.FunctionIdentifier;
import org.apache.spark.sql.catalyst.analysis.FunctionRegistry;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.functions;
import org.apache.spark.sql.types.StructType;

/** Brings a {@link Score} into a query. A session's functions are the one door for it that both Sparks have. */
final class SqlFunctions {
    private SqlFunctions() {}

    private static void define(SparkSession spark, String name, Function<List<Expression>, Expression> call) {
        ScoreInBatches.install(spark);
        spark.sessionState().functionRegistry().createOrReplaceTempFunction(name,
            Catalyst.function(arguments -> call.apply(Catalyst.list(arguments))), "java_udf");
    }

    /** Each Spark qualifies the name in its own way. */
    private static void undefine(SparkSession spark, String name) {
        FunctionRegistry registry = spark.sessionState().functionRegistry();
        Catalyst.<FunctionIdentifier>list(Catalyst.call(registry, "listFunction")).stream()
            .filter(known -> known.funcName().equals(name)).forEach(registry::dropFunction);
    }

    /** The rows with the columns of the passes, which were made for their schema. */
    static Dataset<Row> addScores(Dataset<Row> rows, List<Scoring> passes, Weights.Shared weights, boolean skips) {
        SparkSession spark = rows.sparkSession();
        List<? extends Expression> columns = Catalyst.output(rows.queryExecution().analyzed());
        String name = "caffe_" + UUID.randomUUID().toString().replace("-", "");
        Dataset<Row> scored = rows;
        for (Scoring pass : passes) {
            define(spark, name, none -> Score.of(pass, weights, columns));
            try {
                scored = scored.select(functions.col("*"), functions.expr("inline(array(" + name + "()))"));
                // The function must be there until the plan is resolved.
                scored.schema();
            } finally {
                undefine(spark, name);
            }
            Column first = functions.col("`" + pass.results().fieldNames()[0].replace("`", "``") + "`");
            scored = skips ? scored.filter(first.isNotNull()) : scored;
        }
        return scored;
    }

    /** The function takes the inputs in this order, and gives the only column or a struct of all. */
    static void register(SparkSession spark, String name, List<String> inputs,
        Function<StructType, List<Scoring>> passesFor, Weights.Shared weights) {
        // Calls that are written alike must be equal, or Spark would score for each.
        Map<StructType, List<Scoring>> known = new ConcurrentHashMap<>();
        define(spark, name, arguments -> {
            if (arguments.size() != inputs.size()) {
                throw new IllegalArgumentException(name + " takes an argument for each of the inputs " + inputs
                    + ", but was given " + arguments.size());
            }
            StructType schema = new StructType();
            for (int input = 0; input < inputs.size(); input++) {
                schema = schema.add(inputs.get(input), arguments.get(input).dataType());
            }
            List<String> names = new ArrayList<>();
            List<Expression> values = new ArrayList<>();
            for (Scoring pass : known.computeIfAbsent(schema, passesFor)) {
                Score score = Score.of(pass, weights, arguments);
                names.addAll(Arrays.asList(pass.results().fieldNames()));
                for (int field = 0; field < pass.results().size(); field++) {
                    values.add(Catalyst.field(score, field));
                }
            }
            return values.size() == 1 ? values.get(0) : Catalyst.struct(names, values);
        });
    }
}
