package org.ferrocaffe.spark;

import java.io.Serializable;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.Map;
import java.util.SplittableRandom;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.FileException;
import org.ferrocaffe.ShapeException;

/** Turns rows into records of one length, and records into the batches of a net's inputs. */
final class Feed implements Serializable {
    private static final long serialVersionUID = 1;

    final String[] blobs;
    /** As the definition gives them. */
    final int[][] shapes;
    final int recordBytes;

    private final String[] columns;
    private final int[] positions;
    private final Form[] forms;
    private final boolean[] holdsFloats;
    private final boolean isStrict;

    Feed(Outline net, StructType schema, CaffeParams<?> params) {
        Map<String, String> renamed = Settings.columns(params.getInputCols());
        blobs = net.inputs.keySet().toArray(new String[0]);
        shapes = net.inputs.values().toArray(new int[0][]);
        columns = Arrays.stream(blobs).map(blob -> renamed.getOrDefault(blob, blob)).toArray(String[]::new);
        positions = new int[blobs.length];
        forms = new Form[blobs.length];
        holdsFloats = new boolean[blobs.length];
        for (int input = 0; input < blobs.length; input++) {
            positions[input] = requiredPosition(schema, blobs[input], columns[input]);
            DataType type = schema.fields()[positions[input]].dataType();
            forms[input] = form(input, type, params);
            holdsFloats[input] =
                type instanceof ArrayType && DataTypes.FloatType.equals(((ArrayType) type).elementType());
        }
        recordBytes = Arrays.stream(forms).mapToInt(Form::bytes).reduce(0, Math::addExact);
        isStrict = "error".equals(params.getHandleInvalid());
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

    private Form form(int input, DataType type, CaffeParams<?> params) {
        if (Images.takes(type)) {
            return new Images(shapes[input], params);
        }
        if (Numbers.takes(type)) {
            return new Numbers(itemCount(input));
        }
        throw new IllegalArgumentException("the column '" + columns[input] + "' is of type " + type.simpleString()
            + ", but an input takes numbers, arrays, vectors, images or the bytes of image files");
    }

    int itemCount(int input) {
        return Outline.count(shapes[input]) / shapes[input][0];
    }

    /** Returns false for an invalid row, unless that is an error. */
    boolean pack(Row row, byte[] record) {
        ByteBuffer buffer = ByteBuffer.wrap(record).order(ByteOrder.LITTLE_ENDIAN);
        for (int input = 0; input < forms.length; input++) {
            try {
                if (row.isNullAt(positions[input])) {
                    throw new IllegalArgumentException("it is null");
                }
                forms[input].pack(row.get(positions[input]), buffer);
            } catch (IllegalArgumentException | ShapeException | FileException e) {
                if (isStrict) {
                    throw new IllegalArgumentException("the column '" + columns[input] + "' of a row is invalid: "
                        + e.getMessage() + ". Set handleInvalid to skip or keep to go on. The row: " + describe(row),
                        e);
                }
                return false;
            }
        }
        return true;
    }

    /** Its short values, which are likely to tell which row it is. */
    private static String describe(Row row) {
        String[] values = new String[row.length()];
        for (int index = 0; index < values.length; index++) {
            Object value = row.get(index);
            String text = value == null || value instanceof Number || value instanceof String ? "" + value : "...";
            values[index] = text.substring(0, Math.min(text.length(), 200));
        }
        return Arrays.toString(values);
    }

    /** One array for each input. */
    float[][] newBatch(int rows) {
        float[][] batch = new float[blobs.length][];
        Arrays.setAll(batch, input -> new float[Math.multiplyExact(rows, itemCount(input))]);
        return batch;
    }

    void unpack(byte[] record, float[][] batch, int row, SplittableRandom random) {
        ByteBuffer buffer = ByteBuffer.wrap(record).order(ByteOrder.LITTLE_ENDIAN);
        for (int input = 0; input < forms.length; input++) {
            forms[input].unpack(buffer, batch[input], row * itemCount(input), random);
        }
    }

    /** A row that is in the batch, with its arrays of floats unboxed: they are a fifth the size, and quick to write. */
    Row unboxed(Row row, float[][] batch, int place) {
        Object[] values = new Object[row.length()];
        Arrays.setAll(values, row::get);
        for (int input = 0; input < forms.length; input++) {
            if (holdsFloats[input]) {
                int count = itemCount(input);
                values[positions[input]] = Arrays.copyOfRange(batch[input], place * count, (place + 1) * count);
            }
        }
        return RowFactory.create(values);
    }
}
