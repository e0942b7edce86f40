package org.ferrocaffe.spark;

import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;

/** A {@link Scoring} at work in one task. */
abstract class Scorer {
    final Columns columns;

    private final Scoring scoring;

    Scorer(Scoring scoring, Columns columns) {
        this.scoring = scoring;
        this.columns = columns;
    }

    final int batchSize() {
        return scoring.batchSize();
    }

    /** At most a batch of the rows have all their inputs. An invalid row's results are nulls, or an error. */
    final InternalRow[] score(List<InternalRow> rows) {
        int[] filled = IntStream.range(0, rows.size()).filter(row -> columns.requireFilled(rows.get(row))).toArray();
        InternalRow[] results = new InternalRow[rows.size()];
        Arrays.fill(results, new GenericInternalRow(scoring.results().size()));
        Object[][] values = filled.length == 0 ? new Object[0][]
            : run(Arrays.stream(filled).mapToObj(rows::get).toArray(InternalRow[]::new));
        for (int item = 0; item < values.length; item++) {
            if (values[item] != null) {
                results[filled[item]] = new GenericInternalRow(values[item]);
            }
        }
        return results;
    }

    /** Returns each row's results, or null for an invalid one. */
    abstract Object[][] run(InternalRow[] rows);
}
