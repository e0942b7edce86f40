package org.ferrocaffe.spark;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.UUID;
import java.util.function.BiFunction;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.catalyst.util.GenericArrayData;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.unsafe.types.UTF8String;
import org.ferrocaffe.ChannelOrder;
import org.ferrocaffe.Classification;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.Detection;
import org.ferrocaffe.Detector;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Model;
import org.ferrocaffe.Options;
import org.ferrocaffe.OutOfMemoryException;
import org.ferrocaffe.Outcome;
import org.ferrocaffe.Photo;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.internal.DefinitionOps;

/** Adds the likeliest classes of photos, or the objects in them, as a {@link Classifier} or {@link Detector} finds. */
final class PhotoScoring extends Scoring {
    private static final long serialVersionUID = 1;
    private static final String CLASS = "index int not null, label string not null, score float not null";
    private static final String BOX = ", left float not null, top float not null, right float not null, "
        + "bottom float not null";

    private final boolean detects;
    /** Null leaves the choice to the library. */
    private final String blob;
    private final String[] labels;
    private final int topK;
    private final float threshold;
    private final int batchSize;
    private final StructType results;
    /** Passes of one kind can use the same finder. */
    private final String kind;

    /** A classifier or a detector. */
    private static final class Finder {
        private BiFunction<PhotoScoring, List<Photo>, List<? extends Outcome<?>>> find;
        private Runnable close;
    }

    /** The entry is {@code column} or {@code blob=column}. */
    PhotoScoring(byte[] net, String entry, boolean detects, StructType given, CaffeParams<?> params) {
        super(Outline.upTo(net, blobs(net, entry)), given, params);
        if (feed.forms.length != 1 || !(feed.forms[0] instanceof Images)) {
            throw new IllegalArgumentException((detects ? "detectionsCol" : "classesCol") + " needs a net whose one "
                + "input reads images or the bytes of image files, but " + Arrays.toString(feed.blobs) + " read "
                + Arrays.toString(feed.columns.names) + ", the first of type " + feed.columns.type(0).simpleString());
        }
        this.detects = detects;
        blob = entry.contains("=") ? blobs(net, entry)[0] : null;
        labels = params.getLabels();
        topK = params.getTopK();
        threshold = (float) params.getThreshold();
        batchSize = params.getBatchSize();
        results = new StructType().add(entry.substring(entry.indexOf('=') + 1),
            DataTypes.createArrayType(StructType.fromDDL(detects ? CLASS + BOX : CLASS), false));
        String made = Arrays.deepToString(new Object[] {blob, labels, Images.settings(params)});
        kind = (detects ? "detectors " : "classifiers ")
            + UUID.nameUUIDFromBytes(made.getBytes(StandardCharsets.UTF_8));
    }

    /** Those that the results may come from. */
    static String[] blobs(byte[] net, String entry) {
        return entry.contains("=") ? new String[] {entry.split("=", 2)[0]} : DefinitionOps.get().predictions(net);
    }

    @Override
    StructType results() {
        return results;
    }

    @Override
    int batchSize() {
        return batchSize;
    }

    private Images images() {
        return (Images) feed.forms[0];
    }

    private Finder finder(Model model) {
        Finder finder = new Finder();
        if (detects) {
            Detector detector = new Detector(model, images().preprocessing(), Arrays.asList(labels), blob);
            finder.find = (pass, photos) -> detector.detect(photos, pass.threshold);
            finder.close = detector::close;
        } else {
            Classifier classifier = new Classifier(model, images().preprocessing(), Arrays.asList(labels), blob);
            finder.find = (pass, photos) -> classifier.classify(photos, pass.topK);
            finder.close = classifier::close;
        }
        return finder;
    }

    /** Only a pass tells whether there is a label for each class. */
    @Override
    void check(Weights weights) {
        try (Model model = Model.load(prototxt, weights.caffemodel, Options.defaults().withThreads(1))) {
            Finder finder = finder(model);
            try {
                finder.find.apply(this, Arrays.asList(Photo.of(ByteBuffer.allocate(1), 1, 1, 1, ChannelOrder.GRAY)));
            } finally {
                finder.close.run();
            }
        }
    }

    @Override
    Scorer open(Weights.Shared weights, Columns columns) {
        Finder finder = borrow(weights, kind, this::finder, made -> made.close.run());
        return new Scorer(this, columns) {
            @Override
            Object[][] run(InternalRow[] rows) {
                List<Photo> photos = new ArrayList<>();
                List<Integer> places = new ArrayList<>();
                for (int row = 0; row < rows.length; row++) {
                    try {
                        photos.add(Images.photo(columns.value(rows[row], 0)));
                        places.add(row);
                    } catch (FileException | ShapeException e) {
                        columns.reject(rows[row], 0, e);
                    }
                }
                Object[][] values = new Object[rows.length][];
                List<? extends Outcome<?>> outcomes = finder.find.apply(PhotoScoring.this, photos);
                for (int item = 0; item < outcomes.size(); item++) {
                    RuntimeException failure = outcomes.get(item).failure();
                    int row = places.get(item);
                    if (failure == null) {
                        Object found = outcomes.get(item).get().stream().map(PhotoScoring::struct).toArray();
                        values[row] = new Object[] {new GenericArrayData(found)};
                    } else if (failure instanceof OutOfMemoryException) {
                        // That is no fault of the row, which must not be left out for it.
                        throw failure;
                    } else {
                        columns.reject(rows[row], 0, failure);
                    }
                }
                return values;
            }
        };
    }

    private static InternalRow struct(Object found) {
        if (found instanceof Detection) {
            Detection box = (Detection) found;
            return new GenericInternalRow(new Object[] {box.index(), UTF8String.fromString(box.label()), box.score(),
                box.left(), box.top(), box.right(), box.bottom()});
        }
        Classification one = (Classification) found;
        return new GenericInternalRow(new Object[] {one.index(), UTF8String.fromString(one.label()), one.score()});
    }
}
