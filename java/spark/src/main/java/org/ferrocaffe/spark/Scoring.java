package org.ferrocaffe.spark;

import java.io.Serializable;
import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.Collection;
import java.util.Map;
import org.apache.spark.ml.attribute.AttributeGroup;
import org.apache.spark.ml.linalg.SQLDataTypes;
import org.apache.spark.ml.linalg.Vectors;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.Metadata;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.internal.DefinitionOps;
import org.ferrocaffe.internal.Engine;

/** What a model does to rows of one schema. Making it, on the driver, checks all that can be checked without rows. */
final class Scoring implements Serializable {
    private static final long serialVersionUID = 1;

    /** Only the layers that the outputs need. */
    final byte[] prototxt;
    final String[] outputs;
    final Feed feed;
    final Placement placement;
    final int batchSize;
    /** Whether the net takes only its own batch size, so that a short batch is padded. */
    final boolean pads;
    final boolean keepsInvalid;
    final transient StructType schema;

    private final boolean asVectors;
    private final boolean predicts;

    Scoring(byte[] net, StructType given, CaffeParams<?> params) {
        String[] wanted = params.getOutputCols();
        Map<String, String> columns =
            Settings.columns(wanted.length > 0 ? wanted : DefinitionOps.get().predictions(net));
        if (columns.isEmpty()) {
            throw new IllegalArgumentException("the net has no output but its losses; name blobs with setOutputCols");
        }
        outputs = columns.keySet().toArray(new String[0]);
        byte[] pruned = DefinitionOps.get().prune(net, outputs);
        prototxt = Engine.get().formatText(Engine.NET, pruned);
        Outline outline = new Outline(pruned);
        Arrays.stream(outputs).forEach(outline::checkDivisible);
        feed = new Feed(outline, given, params);
        placement = new Placement(params);
        pads = !Arrays.stream(outputs).allMatch(outline::followsRows);
        batchSize = pads ? outline.batch : params.getBatchSize();
        keepsInvalid = "keep".equals(params.getHandleInvalid());
        asVectors = "vector".equals(params.getOutputType());
        predicts = !params.getPredictionCol().isEmpty();

        StructType all = given;
        for (Map.Entry<String, String> output : columns.entrySet()) {
            // Later stages may rely on a vector's length, which is sure only if the shape follows the rows.
            Metadata length = asVectors && !pads
                ? new AttributeGroup(output.getValue(), outline.countPerRow(output.getKey())).toMetadata()
                : Metadata.empty();
            DataType type =
                asVectors ? SQLDataTypes.VectorType() : DataTypes.createArrayType(DataTypes.FloatType, false);
            all = add(all, output.getValue(), type, length);
        }
        schema = predicts ? add(all, params.getPredictionCol(), DataTypes.DoubleType, Metadata.empty()) : all;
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

    private static StructType add(StructType schema, String column, DataType type, Metadata metadata) {
        if (Feed.position(schema, column) >= 0) {
            throw new IllegalArgumentException("the column '" + column + "' exists already; choose another name");
        }
        return schema.add(column, type, true, metadata);
    }

    /** The row with its values of each output, or with nulls if there are none. */
    Row extend(Row row, FloatBuffer[] results) {
        Object[] values = new Object[row.length() + outputs.length + (predicts ? 1 : 0)];
        for (int index = 0; index < row.length(); index++) {
            values[index] = row.get(index);
        }
        for (int output = 0; results != null && output < outputs.length; output++) {
            float[] floats = new float[results[output].remaining()];
            results[output].get(floats);
            values[row.length() + output] = asVectors ? Vectors.dense(widened(floats)) : floats;
            if (predicts && output == 0) {
                values[values.length - 1] = largest(floats);
            }
        }
        return RowFactory.create(values);
    }

    private static double[] widened(float[] floats) {
        double[] doubles = new double[floats.length];
        Arrays.setAll(doubles, index -> floats[index]);
        return doubles;
    }

    /** Its index, or null if no value is a number. */
    private static Double largest(float[] values) {
        int best = -1;
        for (int index = 0; index < values.length; index++) {
            if (best < 0 ? !Float.isNaN(values[index]) : values[index] > values[best]) {
                best = index;
            }
        }
        return best < 0 ? null : Double.valueOf(best);
    }
}
