package org.ferrocaffe.spark;

import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.spark.TaskContext;
import org.apache.spark.ml.attribute.AttributeGroup;
import org.apache.spark.ml.linalg.SQLDataTypes;
import org.apache.spark.ml.linalg.Vector;
import org.apache.spark.ml.linalg.Vectors;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeArrayData;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.Metadata;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.types.UserDefinedType;
import org.ferrocaffe.Model;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.internal.DefinitionOps;

/** Adds blobs as vectors or arrays, and the prediction. */
final class BlobScoring extends Scoring {
    private static final long serialVersionUID = 1;

    private final String[] outputs;
    private final int batchSize;
    /** Whether the net takes only its own batch size, so that a short batch is padded. */
    private final boolean pads;
    private final boolean asVectors;
    private final StructType results;

    BlobScoring(byte[] net, StructType given, CaffeParams<?> params) {
        this(net, columns(net, params), given, params);
    }

    private BlobScoring(byte[] net, Map<String, String> columns, StructType given, CaffeParams<?> params) {
        super(divisible(net, columns.keySet().toArray(new String[0])), given, params);
        outputs = columns.keySet().toArray(new String[0]);
        pads = !Arrays.stream(outputs).allMatch(outline::followsRows);
        batchSize = pads ? outline.batch : params.getBatchSize();
        asVectors = "vector".equals(params.getOutputType());

        StructType all = new StructType();
        for (Map.Entry<String, String> output : columns.entrySet()) {
            // Later stages may rely on a vector's length, which is sure only if the shape follows the rows.
            Metadata length = asVectors && !pads
                ? new AttributeGroup(output.getValue(), outline.countPerRow(output.getKey())).toMetadata()
                : Metadata.empty();
            DataType type =
                asVectors ? SQLDataTypes.VectorType() : DataTypes.createArrayType(DataTypes.FloatType, false);
            all = all.add(output.getValue(), type, true, length);
        }
        results = params.getPredictionCol().isEmpty() ? all : all.add(params.getPredictionCol(), DataTypes.DoubleType);
    }

    private static Outline divisible(byte[] net, String[] blobs) {
        Outline outline = Outline.upTo(net, blobs);
        Arrays.stream(blobs).forEach(outline::checkDivisible);
        return outline;
    }

    /** Classes and detections take the place of the default outputs. */
    static boolean isWanted(CaffeParams<?> params) {
        return params.getOutputCols().length > 0 || !params.getPredictionCol().isEmpty()
            || params.getClassesCol().isEmpty() && params.getDetectionsCol().isEmpty();
    }

    /** By blob. */
    static Map<String, String> columns(byte[] net, CaffeParams<?> params) {
        String[] wanted = params.getOutputCols();
        Map<String, String> columns =
            Settings.columns(wanted.length > 0 ? wanted : DefinitionOps.get().predictions(net));
        if (columns.isEmpty()) {
            throw new IllegalArgumentException("the net has no output but its losses; name blobs with setOutputCols");
        }
        return columns;
    }

    @Override
    StructType results() {
        return results;
    }

    @Override
    int batchSize() {
        return batchSize;
    }

    @Override
    void check(Weights weights) {
        weights.require(outline.definition, outputs);
    }

    @Override
    Scorer open(Weights.Shared weights, Columns columns) {
        Predictor predictor = borrow(weights, "predictors", Model::newPredictor, Predictor::close);
        int threads = Arrays.stream(feed.forms).anyMatch(Images.class::isInstance) ? TaskContext.get().cpus() : 1;
        float[][] batch = feed.newBatch(batchSize);
        return new Scorer(this, columns) {
            @Override
            Object[][] run(InternalRow[] rows) {
                boolean[] isValid = new boolean[rows.length];
                Background.inParallel(rows.length, threads, row -> {
                    byte[] record = new byte[feed.recordBytes];
                    isValid[row] = feed.pack(rows[row], columns, record);
                    if (isValid[row]) {
                        feed.unpack(record, batch, row, null);
                    }
                });
                return predict(predictor, batch, isValid);
            }
        };
    }

    /** The places of invalid and missing rows repeat a valid one. */
    private Object[][] predict(Predictor predictor, float[][] batch, boolean[] isValid) {
        Object[][] values = new Object[isValid.length][];
        int[] valid = IntStream.range(0, isValid.length).filter(row -> isValid[row]).toArray();
        if (valid.length == 0) {
            return values;
        }
        int size = pads ? batchSize : isValid.length;
        Map<String, Tensor> inputs = new HashMap<>();
        for (int input = 0; input < batch.length; input++) {
            int count = feed.itemCount(input);
            for (int row = 0; row < size; row++) {
                if (row >= isValid.length || !isValid[row]) {
                    System.arraycopy(batch[input], valid[0] * count, batch[input], row * count, count);
                }
            }
            inputs.put(feed.blobs[input],
                Tensor.of(FloatBuffer.wrap(batch[input], 0, size * count), Outline.withRows(feed.shapes[input], size)));
        }
        Tensor[] blobs = predictor.predict(inputs, outputs).values().toArray(new Tensor[0]);
        for (int row : valid) {
            values[row] = new Object[results.size()];
            for (int output = 0; output < blobs.length; output++) {
                float[] floats = (size == 1 ? blobs[output] : blobs[output].item(row)).toArray();
                values[row][output] = asVectors ? vector(floats) : UnsafeArrayData.fromPrimitiveArray(floats);
                if (output == 0 && results.size() > blobs.length) {
                    values[row][blobs.length] = prediction(floats);
                }
            }
        }
        return values;
    }

    @SuppressWarnings("unchecked")
    private static Object vector(float[] floats) {
        double[] doubles = new double[floats.length];
        Arrays.setAll(doubles, index -> floats[index]);
        return ((UserDefinedType<Vector>) SQLDataTypes.VectorType()).serialize(Vectors.dense(doubles));
    }

    /** The one value of a regression; else the index of the largest, or null if no value is a number. */
    private static Double prediction(float[] values) {
        if (values.length == 1) {
            return (double) values[0];
        }
        int best = -1;
        for (int index = 0; index < values.length; index++) {
            if (best < 0 ? !Float.isNaN(values[index]) : values[index] > values[best]) {
                best = index;
            }
        }
        return best < 0 ? null : Double.valueOf(best);
    }
}
