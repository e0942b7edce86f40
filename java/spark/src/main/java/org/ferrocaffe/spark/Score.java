package org.ferrocaffe.spark;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.stream.IntStream;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.CreateNamedStruct;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.Unevaluable;
import org.apache.spark.sql.catalyst.expressions.codegen.CodegenContext;
import org.apache.spark.sql.catalyst.expressions.codegen.CodegenFallback;
import org.apache.spark.sql.catalyst.expressions.codegen.ExprCode;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.StructType;

/**
 * A pass of a net as an expression, so that Catalyst can move filters past it and drop it. It takes a struct of the
 * inputs, and gives one of the results, which are null for an invalid row.
 *
 * <p>{@link ScoreInBatches} replaces it wherever it is sure to be evaluated. Elsewhere it scores a row at a time.
 * {@code Unevaluable} only keeps the optimizer from doing so on the driver.
 */
final class Score extends Expression implements CodegenFallback, Unevaluable, Serializable {
    private static final long serialVersionUID = 1;

    final Scoring scoring;
    final Weights.Shared weights;

    private final Expression inputs;
    private transient Scorer scorer;
    private transient TaskContext task;

    private Score(Scoring scoring, Weights.Shared weights, Expression inputs) {
        this.scoring = scoring;
        this.weights = weights;
        this.inputs = inputs;
    }

    /** The columns are those of the schema that the scoring was made for. */
    static Score of(Scoring scoring, Weights.Shared weights, List<? extends Expression> columns) {
        List<Expression> read = new ArrayList<>();
        IntStream.of(scoring.feed.columns.positions).forEach(position -> read.add(columns.get(position)));
        return new Score(scoring, weights, Catalyst.struct(read));
    }

    /** The value of each input. */
    List<Expression> arguments() {
        List<Expression> arguments = new ArrayList<>();
        for (int input = 0; input < scoring.feed.blobs.length; input++) {
            arguments.add(inputs instanceof CreateNamedStruct
                ? Catalyst.<Expression>children(inputs).get(2 * input + 1) : Catalyst.field(inputs, input));
        }
        return arguments;
    }

    @Override
    public Object eval(InternalRow row) {
        if (TaskContext.get() == null) {
            throw new UnsupportedOperationException("a model scores only in tasks, so it cannot choose partitions");
        }
        if (task != TaskContext.get()) {
            int[] positions = IntStream.range(0, scoring.feed.blobs.length).toArray();
            scorer = scoring.open(weights, scoring.feed.columns.at((StructType) inputs.dataType(), positions));
            task = TaskContext.get();
        }
        return scorer.score(Collections.singletonList((InternalRow) inputs.eval(row)))[0];
    }

    @Override
    public ExprCode doGenCode(CodegenContext context, ExprCode result) {
        return CodegenFallback.super.doGenCode(context, result);
    }

    /** This return type is Scala 2.13's, and the compiler adds a bridge with 2.12's. */
    @Override
    public scala.collection.immutable.Seq<Expression> children() {
        return Catalyst.seq(Collections.singletonList(inputs));
    }

    @Override
    public Expression withNewChildrenInternal(scala.collection.IndexedSeq<Expression> children) {
        return new Score(scoring, weights, Catalyst.<Expression>list(children).get(0));
    }

    /** The same method, as it is in Scala 2.13. */
    public TreeNode<Expression> withNewChildrenInternal(scala.collection.immutable.IndexedSeq<Expression> children) {
        return new Score(scoring, weights, Catalyst.<Expression>list(children).get(0));
    }

    @Override
    public DataType dataType() {
        return scoring.results();
    }

    @Override
    public boolean nullable() {
        return false;
    }

    @Override
    public String prettyName() {
        return "caffe";
    }

    @Override
    public int productArity() {
        return 1;
    }

    @Override
    public Object productElement(int index) {
        return inputs;
    }

    @Override
    public boolean canEqual(Object other) {
        return other instanceof Score;
    }

    @Override
    public boolean equals(Object other) {
        return canEqual(other) && scoring == ((Score) other).scoring && inputs.equals(((Score) other).inputs);
    }

    @Override
    public int hashCode() {
        return Objects.hash(scoring, inputs);
    }
}
