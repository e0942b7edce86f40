package org.ferrocaffe.spark;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.UUID;
import java.util.function.Consumer;
import java.util.function.Function;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.Model;
import org.ferrocaffe.internal.Engine;

/**
 * One pass of a net over rows of one schema, and the columns that it adds. Making it, on the driver, checks all that
 * can be checked without rows and weights.
 */
abstract class Scoring implements Serializable {
    private static final long serialVersionUID = 1;

    /** Only the layers that the results need. */
    final byte[] prototxt;
    final transient Outline outline;
    final Feed feed;

    private final Placement placement;

    /** An executor's one copy of a model. */
    private static final class Loaded implements Residents.Resident {
        private final Model model;

        Loaded(Model model) {
            this.model = model;
        }

        @Override
        public void close() {
            model.close();
        }
    }

    Scoring(Outline outline, StructType given, CaffeParams<?> params) {
        this.outline = outline;
        prototxt = Engine.get().formatText(Engine.NET, outline.definition);
        feed = new Feed(outline, given, params);
        placement = new Placement(params);
    }

    /** The passes that the parameters ask for. */
    static List<Scoring> all(byte[] definition, StructType given, CaffeParams<?> params) {
        byte[] net = Outline.sized(definition, params);
        List<Scoring> passes = new ArrayList<>();
        if (BlobScoring.isWanted(params)) {
            passes.add(new BlobScoring(net, given, params));
        }
        if (!params.getClassesCol().isEmpty()) {
            passes.add(new PhotoScoring(net, params.getClassesCol(), false, given, params));
        }
        if (!params.getDetectionsCol().isEmpty()) {
            passes.add(new PhotoScoring(net, params.getDetectionsCol(), true, given, params));
        }
        return passes;
    }

    /** The schema with the passes' columns. */
    static StructType extend(StructType given, List<Scoring> passes) {
        StructType schema = given;
        for (Scoring pass : passes) {
            for (StructField field : pass.results().fields()) {
                if (Columns.position(schema, field.name()) >= 0) {
                    throw new IllegalArgumentException(
                        "the column '" + field.name() + "' exists already; choose another name");
                }
                schema = schema.add(field);
            }
        }
        return schema;
    }

    /** Fails if {@code inputCols} names a blob that is not among these. */
    static void checkInputNames(CaffeParams<?> params, Collection<String> inputs) {
        for (String blob : Settings.columns(params.getInputCols()).keySet()) {
            if (!inputs.contains(blob)) {
                throw new IllegalArgumentException("inputCols names '" + blob + "', but the net's inputs are "
                    + inputs);
            }
        }
    }

    /** The first is null only for an invalid row. */
    abstract StructType results();

    abstract int batchSize();

    /** Fails on the driver, as every task would, if the weights or what else the pass was given do not do. */
    abstract void check(Weights weights);

    /** It serves the calling task until that ends. */
    abstract Scorer open(Weights.Shared weights, Columns columns);

    /** Lends the calling task a predictor, or what has one. Those of one kind are interchangeable. */
    final <T> T borrow(Weights.Shared weights, String kind, Function<Model, T> make, Consumer<T> closer) {
        String key = weights.id + " " + UUID.nameUUIDFromBytes(prototxt) + " " + placement.key();
        Model model = Residents.borrow(key, Loaded.class,
            () -> new Loaded(Model.load(prototxt, weights.caffemodel(), placement.options()))).model;
        return Pool.borrow(kind + " of " + key, () -> make.apply(model), closer);
    }
}
