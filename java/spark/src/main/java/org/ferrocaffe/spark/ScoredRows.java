package org.ferrocaffe.spark;

import java.nio.FloatBuffer;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.UUID;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.spark.TaskContext;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.sql.Row;
import org.apache.spark.util.TaskCompletionListener;
import org.ferrocaffe.Model;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Tensor;

/** One partition's rows, scored a batch at a time as they are asked for. */
final class ScoredRows implements Iterator<Row> {
    /** Invalid rows that are kept wait in line too, but no more than so many batches of them. */
    private static final int WAITING_BATCHES = 8;

    private final Iterator<Row> source;
    private final Scoring scoring;
    private final Predictor predictor;
    private final byte[] record;
    private final float[][] batch;
    private final Queue<Row> scored = new ArrayDeque<>();

    /** An executor's one copy of a model, and the predictors that no task is using. */
    private static final class Loaded implements Residents.Resident {
        private final Model model;
        private final Queue<Predictor> idle = new ConcurrentLinkedQueue<>();

        Loaded(Model model) {
            this.model = model;
        }

        @Override
        public void close() {
            idle.forEach(Predictor::close);
            model.close();
        }
    }

    ScoredRows(Iterator<Row> source, Scoring scoring, String weightsId, Broadcast<byte[]> weights) {
        this.source = source;
        this.scoring = scoring;
        String key = weightsId + " " + UUID.nameUUIDFromBytes(scoring.prototxt) + " " + scoring.placement.key();
        Loaded loaded = Residents.borrow(key, Loaded.class,
            () -> new Loaded(Model.load(scoring.prototxt, weights.value(), scoring.placement.options())));
        Predictor idle = loaded.idle.poll();
        predictor = idle != null ? idle : loaded.model.newPredictor();
        // Listeners run in reverse, so this one precedes the end of the loan.
        TaskContext.get().addTaskCompletionListener((TaskCompletionListener) task -> {
            if (task.isFailed()) {
                predictor.close();
            } else {
                loaded.idle.add(predictor);
            }
        });
        record = new byte[scoring.feed.recordBytes];
        batch = scoring.feed.newBatch(scoring.batchSize);
    }

    @Override
    public boolean hasNext() {
        while (scored.isEmpty() && source.hasNext()) {
            scoreBatch();
        }
        return !scored.isEmpty();
    }

    @Override
    public Row next() {
        hasNext();
        return scored.remove();
    }

    private void scoreBatch() {
        List<Row> rows = new ArrayList<>();
        BitSet valid = new BitSet();
        int filled = 0;
        while (filled < scoring.batchSize && rows.size() / WAITING_BATCHES < scoring.batchSize && source.hasNext()) {
            Row row = source.next();
            if (scoring.feed.pack(row, record)) {
                scoring.feed.unpack(record, batch, filled, null);
                valid.set(rows.size());
                rows.add(scoring.feed.unboxed(row, batch, filled++));
            } else if (scoring.keepsInvalid) {
                rows.add(row);
            }
        }
        int size = scoring.pads ? scoring.batchSize : filled;
        Tensor[] results = filled == 0 ? null : predict(filled, size);
        for (int index = 0, item = 0; index < rows.size(); index++) {
            scored.add(scoring.extend(rows.get(index), valid.get(index) ? items(results, item++, size) : null));
        }
    }

    /** Rows beyond those filled repeat the first, which is known to be valid. */
    private Tensor[] predict(int filled, int size) {
        Feed feed = scoring.feed;
        Map<String, Tensor> inputs = new HashMap<>();
        for (int input = 0; input < batch.length; input++) {
            int count = feed.itemCount(input);
            for (int row = filled; row < size; row++) {
                System.arraycopy(batch[input], 0, batch[input], row * count, count);
            }
            inputs.put(feed.blobs[input],
                Tensor.of(FloatBuffer.wrap(batch[input], 0, size * count), Outline.withRows(feed.shapes[input], size)));
        }
        return predictor.predict(inputs, scoring.outputs).values().toArray(new Tensor[0]);
    }

    private static FloatBuffer[] items(Tensor[] results, int item, int size) {
        return Arrays.stream(results).map(all -> (size == 1 ? all : all.item(item)).buffer())
            .toArray(FloatBuffer[]::new);
    }
}
