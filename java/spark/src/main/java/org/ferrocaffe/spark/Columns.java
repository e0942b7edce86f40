package org.ferrocaffe.spark;

import java.io.Serializable;
import java.util.Arrays;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.NumericType;
import org.apache.spark.sql.types.StringType;
import org.apache.spark.sql.types.StructType;

/** Where a net's inputs are in Spark's internal rows, and what becomes of a row with an invalid one. */
final class Columns implements Serializable {
    private static final long serialVersionUID = 1;

    /** This and the positions are by input. */
    final String[] names;
    final int[] positions;

    private final DataType[] types;
    private final boolean isStrict;

    private Columns(String[] names, StructType schema, int[] positions, boolean isStrict) {
        this.names = names;
        this.positions = positions;
        this.isStrict = isStrict;
        types = Arrays.stream(schema.fields()).map(field -> field.dataType()).toArray(DataType[]::new);
    }

    static Columns of(String[] blobs, StructType schema, CaffeParams<?> params) {
        Map<String, String> renamed = Settings.columns(params.getInputCols());
        String[] names = Arrays.stream(blobs).map(blob -> renamed.getOrDefault(blob, blob)).toArray(String[]::new);
        int[] positions = new int[blobs.length];
        Arrays.setAll(positions, input -> requiredPosition(schema, blobs[input], names[input]));
        return new Columns(names, schema, positions, "error".equals(params.getHandleInvalid()));
    }

    /** The same inputs, in rows of another schema. */
    Columns at(StructType schema, int[] newPositions) {
        return new Columns(names, schema, newPositions, isStrict);
    }

    static int requiredPosition(StructType schema, String blob, String column) {
        int found = position(schema, column);
        if (found < 0) {
            throw new IllegalArgumentException("the input '" + blob + "' needs the column '" + column
                + "', but there are " + Arrays.toString(schema.fieldNames()) + "; name another with setInputCol");
        }
        return found;
    }

    /** Case counts only where it tells columns apart. Returns -1 if there is none. */
    static int position(StructType schema, String column) {
        String[] names = schema.fieldNames();
        int found = Arrays.asList(names).indexOf(column);
        for (int index = 0; found < 0 && index < names.length; index++) {
            found = names[index].equalsIgnoreCase(column) ? index : -1;
        }
        return found;
    }

    DataType type(int input) {
        return types[positions[input]];
    }

    Object value(InternalRow row, int input) {
        return row.get(positions[input], type(input));
    }

    boolean areFilled(InternalRow row) {
        return IntStream.of(positions).noneMatch(row::isNullAt);
    }

    /** Returns false for a row with a null input, unless that is an error. */
    boolean requireFilled(InternalRow row) {
        for (int input = 0; input < positions.length; input++) {
            if (row.isNullAt(positions[input])) {
                reject(row, input, new IllegalArgumentException("it is null"));
                return false;
            }
        }
        return true;
    }

    /** Returns only if invalid rows are no error. */
    void reject(InternalRow row, int input, RuntimeException cause) {
        if (isStrict) {
            throw new IllegalArgumentException("the column '" + names[input] + "' of a row is invalid: "
                + cause.getMessage() + ". Set handleInvalid to skip or keep to go on. The row: " + describe(row),
                cause);
        }
    }

    /** Its short values, which are likely to tell which row it is. */
    private String describe(InternalRow row) {
        String[] values = new String[types.length];
        for (int index = 0; index < values.length; index++) {
            boolean isShort = types[index] instanceof NumericType || types[index] instanceof StringType;
            String text = row.isNullAt(index) ? "null" : isShort ? row.get(index, types[index]).toString() : "...";
            values[index] = text.substring(0, Math.min(text.length(), 200));
        }
        return Arrays.toString(values);
    }
}
