package org.ferrocaffe.spark;

import java.nio.ByteBuffer;
import java.util.SplittableRandom;
import org.apache.spark.ml.linalg.SQLDataTypes;
import org.apache.spark.ml.linalg.Vector;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.BooleanType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.DoubleType;
import org.apache.spark.sql.types.FloatType;
import org.apache.spark.sql.types.NumericType;
import org.apache.spark.sql.types.UserDefinedType;
import org.ferrocaffe.ShapeException;

/** Numbers, vectors and arrays of them, nested to any depth, in row-major order. */
final class Numbers implements Form {
    private static final long serialVersionUID = 1;

    private final int count;
    private final DataType columnType;

    Numbers(int count, DataType columnType) {
        this.count = count;
        this.columnType = columnType;
    }

    static boolean takes(DataType type) {
        return type instanceof ArrayType ? takes(((ArrayType) type).elementType())
            : type instanceof NumericType || type instanceof BooleanType || SQLDataTypes.VectorType().equals(type);
    }

    @Override
    public int bytes() {
        return Math.multiplyExact(count, Float.BYTES);
    }

    @Override
    public void pack(Object value, ByteBuffer record) {
        long given = append(value, columnType, record, 0);
        if (given != count) {
            throw new ShapeException("it has " + given + " values, but the input takes " + count);
        }
    }

    /** Returns how many values there are so far. Those beyond the input's are only counted. */
    private long append(Object value, DataType type, ByteBuffer record, long before) {
        if (type instanceof ArrayType) {
            return appendArray((ArrayData) value, (ArrayType) type, record, before);
        }
        if (type instanceof UserDefinedType) {
            Vector vector = (Vector) ((UserDefinedType<?>) type).deserialize(value);
            if (before + vector.size() <= count) {
                put(vector.toArray(), record);
            }
            return before + vector.size();
        }
        if (before < count) {
            record.putFloat(value instanceof Number ? ((Number) value).floatValue()
                : value instanceof Decimal ? ((Decimal) value).toFloat() : (Boolean) value ? 1 : 0);
        }
        return before + 1;
    }

    private long appendArray(ArrayData array, ArrayType type, ByteBuffer record, long before) {
        int length = array.numElements();
        for (int index = type.containsNull() ? 0 : length; index < length; index++) {
            if (array.isNullAt(index)) {
                throw new IllegalArgumentException("its value " + (before + index) + " is null");
            }
        }
        DataType element = type.elementType();
        boolean fits = before + length <= count;
        if (fits && element instanceof FloatType) {
            record.asFloatBuffer().put(array.toFloatArray());
            record.position(record.position() + length * Float.BYTES);
        } else if (fits && element instanceof DoubleType) {
            put(array.toDoubleArray(), record);
        } else {
            long seen = before;
            for (int index = 0; index < length; index++) {
                seen = append(array.get(index, element), element, record, seen);
            }
            return seen;
        }
        return before + length;
    }

    private static void put(double[] values, ByteBuffer record) {
        for (double value : values) {
            record.putFloat((float) value);
        }
    }

    @Override
    public void unpack(ByteBuffer record, float[] batch, int start, SplittableRandom random) {
        record.asFloatBuffer().get(batch, start, count);
        record.position(record.position() + bytes());
    }
}
