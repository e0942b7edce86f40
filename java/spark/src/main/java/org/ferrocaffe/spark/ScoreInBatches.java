package org.ferrocaffe.spark;

import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.spark.sql.ExperimentalMethods;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.expressions.And;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.ConditionalExpression;
import org.apache.spark.sql.catalyst.expressions.CreateArray;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.Inline;
import org.apache.spark.sql.catalyst.expressions.LambdaFunction;
import org.apache.spark.sql.catalyst.expressions.Or;
import org.apache.spark.sql.catalyst.expressions.SubqueryExpression;
import org.apache.spark.sql.catalyst.expressions.aggregate.AggregateExpression;
import org.apache.spark.sql.catalyst.optimizer.ColumnPruning;
import org.apache.spark.sql.catalyst.plans.logical.Aggregate;
import org.apache.spark.sql.catalyst.plans.logical.Filter;
import org.apache.spark.sql.catalyst.plans.logical.Generate;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.plans.logical.MapPartitions;
import org.apache.spark.sql.catalyst.plans.logical.Project;
import org.apache.spark.sql.catalyst.plans.logical.Sort;
import org.apache.spark.sql.catalyst.rules.Rule;
import org.apache.spark.sql.types.StructType;

/**
 * The optimizer's last rule, after Spark has pushed filters and pruned columns. It drops the passes whose results
 * nothing reads, and gives each other {@link Score} a {@code MapPartitions} of its own, which works in batches.
 *
 * <p>{@code transform} adds its columns as {@code inline(array(score))}. Catalyst moves the filters on other columns
 * below such a generator, but not those on its own, which would score twice.
 */
final class ScoreInBatches extends Rule<LogicalPlan> {
    static void install(SparkSession spark) {
        ExperimentalMethods methods = spark.sessionState().experimentalMethods();
        synchronized (ScoreInBatches.class) {
            List<Object> rules = Catalyst.list(Catalyst.call(methods, "extraOptimizations"));
            if (rules.stream().noneMatch(ScoreInBatches.class::isInstance)) {
                rules.add(new ScoreInBatches());
                Catalyst.call(methods, "extraOptimizations_$eq", Catalyst.seq(rules));
            }
        }
    }

    @Override
    public LogicalPlan apply(LogicalPlan plan) {
        LogicalPlan pruned = withoutUnread(plan);
        return pruned == plan ? inBatches(plan) : apply(ColumnPruning.apply(pruned));
    }

    private static LogicalPlan withoutUnread(LogicalPlan plan) {
        if (plan instanceof Project && addsScores(((Project) plan).child())) {
            Generate scores = (Generate) ((Project) plan).child();
            if (plan.references().subsetOf(scores.child().outputSet())) {
                return withChild(plan, scores.child());
            }
        }
        return plan.mapChildren(Catalyst.function(ScoreInBatches::withoutUnread));
    }

    private static boolean addsScores(LogicalPlan plan) {
        Object generator = plan instanceof Generate ? ((Generate) plan).generator() : null;
        Expression array = generator instanceof Inline ? ((Inline) generator).child() : null;
        return array instanceof CreateArray && Catalyst.children(array).size() == 1
            && Catalyst.children(array).get(0) instanceof Score;
    }

    private static LogicalPlan withChild(LogicalPlan plan, LogicalPlan child) {
        return plan.mapChildren(Catalyst.function(old -> child));
    }

    private static LogicalPlan inBatches(LogicalPlan plan) {
        boolean evaluatesEachRow = plan instanceof Project || plan instanceof Generate || plan instanceof Filter
            || plan instanceof Sort || plan instanceof Aggregate;
        if (!evaluatesEachRow || expressions(plan).noneMatch(ScoreInBatches::holdsScore)) {
            return plan.mapChildren(Catalyst.function(ScoreInBatches::inBatches));
        }
        LogicalPlan done;
        if (plan instanceof Filter) {
            done = new Below(plan).rows;
        } else {
            LogicalPlan child = Catalyst.<LogicalPlan>children(plan).get(0);
            Below below = new Below(child);
            LogicalPlan above = plan.mapExpressions(Catalyst.function(
                value -> plan instanceof Aggregate ? below.takeFromAggregates(value) : below.take(value)));
            done = withChild(above, below.rows);
        }
        List<Attribute> output = Catalyst.output(plan);
        return Catalyst.output(done).size() == output.size() ? done : Catalyst.project(output, done);
    }

    private static Stream<Expression> expressions(LogicalPlan plan) {
        return Catalyst.<Expression>list(Catalyst.call(plan, "expressions")).stream();
    }

    private static boolean holdsScore(Expression value) {
        return value.exists(Catalyst.function(part -> part instanceof Score));
    }

    private static Stream<Expression> conjuncts(Expression condition) {
        return condition instanceof And
            ? Stream.concat(conjuncts(((And) condition).left()), conjuncts(((And) condition).right()))
            : Stream.of(condition);
    }

    /** An operator's input, which grows by a column for each score that is taken out of the operator. */
    private static final class Below {
        private final Map<Expression, Attribute> taken = new HashMap<>();
        private LogicalPlan rows;

        /** The scores that a filter needs stay available to the operator above it. */
        Below(LogicalPlan plan) {
            if (!(plan instanceof Filter && holdsScore(((Filter) plan).condition()))) {
                rows = inBatches(plan);
                return;
            }
            rows = inBatches(((Filter) plan).child());
            Map<Boolean, List<Expression>> byScoring =
                conjuncts(((Filter) plan).condition()).collect(Collectors.partitioningBy(ScoreInBatches::holdsScore));
            byScoring.get(false).stream().reduce(And::new).ifPresent(cheap -> rows = new Filter(cheap, rows));
            for (Expression condition : byScoring.get(true)) {
                Expression rest = take(condition);
                rows = new Filter(rest, rows);
            }
        }

        /** What stands outside the aggregate functions is evaluated for each group, not for each row. */
        Expression takeFromAggregates(Expression value) {
            if (value instanceof AggregateExpression) {
                return ((AggregateExpression) value).filter().isEmpty() ? take(value) : value;
            }
            return value.mapChildren(Catalyst.function(this::takeFromAggregates));
        }

        /** A score that some rows never reach stays where it is, since it might fail on those. */
        Expression take(Expression value) {
            if (value instanceof LambdaFunction || value instanceof SubqueryExpression) {
                return value;
            }
            if (value instanceof ConditionalExpression || value instanceof And || value instanceof Or) {
                Expression first = Catalyst.<Expression>children(value).get(0);
                return value.mapChildren(Catalyst.function(part -> part == first ? take(part) : part));
            }
            Expression rest = value.mapChildren(Catalyst.function(this::take));
            if (!(rest instanceof Score)) {
                return rest;
            }
            return rest.deterministic() ? taken.computeIfAbsent(rest.canonicalized(), unused -> add((Score) rest))
                : add((Score) rest);
        }

        /** The operator that Spark has for objects hands a struct on just as well, and converts nothing. */
        private Attribute add(Score score) {
            List<Attribute> carried = Catalyst.output(rows);
            List<Expression> fields = new ArrayList<>(carried);
            int[] positions = score.arguments().stream().mapToInt(argument -> position(argument, fields)).toArray();
            Expression packed = Catalyst.struct(fields);
            StructType type = (StructType) packed.dataType();
            Attribute pair = Catalyst.attribute("scored",
                new StructType().add("row", type, false).add("results", score.dataType(), false));
            Columns inputs = score.scoring.feed.columns.at(type, positions);
            Expression row = Catalyst.alias(packed, Catalyst.attribute("row", type));
            LogicalPlan scored = new MapPartitions(new ScoredRows.OfPartition(score.scoring, score.weights, inputs),
                pair, Catalyst.project(Collections.singletonList(row), rows));

            List<Expression> unpacked = new ArrayList<>();
            carried.forEach(
                old -> unpacked.add(Catalyst.alias(Catalyst.field(Catalyst.field(pair, 0), unpacked.size()), old)));
            Attribute results = Catalyst.attribute("results", score.dataType());
            unpacked.add(Catalyst.alias(Catalyst.field(pair, 1), results));
            rows = Catalyst.project(unpacked, scored);
            return results;
        }

        /** It is added unless it is there. */
        private static int position(Expression value, List<Expression> fields) {
            for (int index = 0; index < fields.size(); index++) {
                if (fields.get(index).semanticEquals(value)) {
                    return index;
                }
            }
            fields.add(value);
            return fields.size() - 1;
        }
    }
}
