package org.ferrocaffe.spark;

import java.io.Serializable;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.SplittableRandom;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.FileException;
import org.ferrocaffe.ShapeException;

/** Turns rows into records of one length, and records into the batches of a net's inputs. */
final class Feed implements Serializable {
    private static final long serialVersionUID = 1;

    final String[] blobs;
    /** As the definition gives them. */
    final int[][] shapes;
    final Columns columns;
    final Form[] forms;
    final int recordBytes;

    Feed(Outline net, StructType schema, CaffeParams<?> params) {
        blobs = net.inputs.keySet().toArray(new String[0]);
        shapes = net.inputs.values().toArray(new int[0][]);
        columns = Columns.of(blobs, schema, params);
        forms = new Form[blobs.length];
        Arrays.setAll(forms, input -> form(input, params));
        recordBytes = Arrays.stream(forms).mapToInt(Form::bytes).reduce(0, Math::addExact);
    }

    private Form form(int input, CaffeParams<?> params) {
        DataType type = columns.type(input);
        if (Images.takes(type)) {
            return new Images(shapes[input], params);
        }
        if (Numbers.takes(type)) {
            return new Numbers(itemCount(input), type);
        }
        throw new IllegalArgumentException("the column '" + columns.names[input] + "' is of type " + type.simpleString()
            + ", but an input takes numbers, arrays, vectors, images or the bytes of image files");
    }

    int itemCount(int input) {
        return Outline.count(shapes[input]) / shapes[input][0];
    }

    /** Returns false for an invalid row, unless that is an error. */
    boolean pack(InternalRow row, Columns in, byte[] record) {
        if (!in.requireFilled(row)) {
            return false;
        }
        ByteBuffer buffer = ByteBuffer.wrap(record).order(ByteOrder.LITTLE_ENDIAN);
        for (int input = 0; input < forms.length; input++) {
            try {
                forms[input].pack(in.value(row, input), buffer);
            } catch (IllegalArgumentException | ShapeException | FileException e) {
                in.reject(row, input, e);
                return false;
            }
        }
        return true;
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
}
