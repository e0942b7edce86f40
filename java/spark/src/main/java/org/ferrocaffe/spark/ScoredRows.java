package org.ferrocaffe.spark;

import java.io.Serializable;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.Queue;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import scala.collection.JavaConverters;
import scala.runtime.AbstractFunction1;

/** One partition's rows, each paired with its results. They are scored a batch at a time as they are asked for. */
final class ScoredRows implements Iterator<Object> {
    /** Rows with a null input wait in line too, but no more than so many batches of them. */
    private static final int WAITING_BATCHES = 8;

    private final scala.collection.Iterator<Object> source;
    private final Scorer scorer;
    private final int batchSize;
    private final Queue<InternalRow> scored = new ArrayDeque<>();

    /** The function of a {@code MapPartitions}. */
    static final class OfPartition
        extends AbstractFunction1<scala.collection.Iterator<Object>, scala.collection.Iterator<Object>>
        implements Serializable {
        private static final long serialVersionUID = 1;

        private final Scoring scoring;
        private final Weights.Shared weights;
        private final Columns columns;

        OfPartition(Scoring scoring, Weights.Shared weights, Columns columns) {
            this.scoring = scoring;
            this.weights = weights;
            this.columns = columns;
        }

        @Override
        public scala.collection.Iterator<Object> apply(scala.collection.Iterator<Object> rows) {
            return !rows.hasNext() ? rows
                : JavaConverters.asScalaIterator(new ScoredRows(rows, scoring.open(weights, columns)));
        }

        /** For {@code explain}. */
        @Override
        public String toString() {
            return "caffe" + Arrays.toString(scoring.results().fieldNames());
        }
    }

    private ScoredRows(scala.collection.Iterator<Object> source, Scorer scorer) {
        this.source = source;
        this.scorer = scorer;
        batchSize = scorer.batchSize();
    }

    @Override
    public boolean hasNext() {
        return !scored.isEmpty() || source.hasNext();
    }

    @Override
    public Object next() {
        if (scored.isEmpty()) {
            scoreBatch();
        }
        return scored.remove();
    }

    private void scoreBatch() {
        List<InternalRow> rows = new ArrayList<>();
        int filled = 0;
        while (filled < batchSize && rows.size() / WAITING_BATCHES < batchSize && source.hasNext()) {
            // Spark writes the next row over this one.
            InternalRow row = ((InternalRow) source.next()).copy();
            rows.add(row);
            filled += scorer.columns.areFilled(row) ? 1 : 0;
        }
        InternalRow[] results = scorer.score(rows);
        for (int index = 0; index < results.length; index++) {
            scored.add(new GenericInternalRow(new Object[] {rows.get(index), results[index]}));
        }
    }
}
