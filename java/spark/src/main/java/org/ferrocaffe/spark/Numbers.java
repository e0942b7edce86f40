package org.ferrocaffe.spark;

import java.lang.reflect.Array;
import java.nio.ByteBuffer;
import java.util.Collection;
import java.util.SplittableRandom;
import org.apache.spark.ml.linalg.SQLDataTypes;
import org.apache.spark.ml.linalg.Vector;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.BooleanType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.NumericType;
import org.ferrocaffe.ShapeException;
import scala.collection.Iterator;

/** Numbers, vectors and arrays of them, nested to any depth, in row-major order. */
final class Numbers implements Form {
    private static final long serialVersionUID = 1;

    private final int count;

    Numbers(int count) {
        this.count = count;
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
        long given = append(value, record, 0);
        if (given != count) {
            throw new ShapeException("it has " + given + " values, but the input takes " + count);
        }
    }

    /** Returns how many values there are so far. Those beyond the input's are only counted. */
    private long append(Object value, ByteBuffer record, long before) {
        long seen = before;
        if (value instanceof Number || value instanceof Boolean) {
            if (seen++ < count) {
                record.putFloat(value instanceof Number ? ((Number) value).floatValue() : (Boolean) value ? 1 : 0);
            }
        } else if (value instanceof Vector) {
            seen += ((Vector) value).size();
            if (seen <= count) {
                for (double element : ((Vector) value).toArray()) {
                    record.putFloat((float) element);
                }
            }
        } else if (value == null) {
            throw new IllegalArgumentException("its value " + seen + " is null");
        } else if (value instanceof float[] && seen + ((float[]) value).length <= count) {
            seen += ((float[]) value).length;
            for (float element : (float[]) value) {
                record.putFloat(element);
            }
        } else if (value.getClass().isArray()) {
            // Between two typed steps Spark hands a row on as its maker built it.
            for (int index = 0; index < Array.getLength(value); index++) {
                seen = append(Array.get(value, index), record, seen);
            }
        } else if (value instanceof Collection) {
            seen = append(((Collection<?>) value).toArray(), record, seen);
        } else {
            for (Iterator<?> elements = ((scala.collection.Iterable<?>) value).iterator(); elements.hasNext();) {
                Object element = elements.next();
                // This is the hot loop of a column of floats, and the recursive call is not inlined.
                if (element instanceof Float && seen < count) {
                    record.putFloat((Float) element);
                    seen++;
                } else {
                    seen = append(element, record, seen);
                }
            }
        }
        return seen;
    }

    @Override
    public void unpack(ByteBuffer record, float[] batch, int start, SplittableRandom random) {
        record.asFloatBuffer().get(batch, start, count);
        record.position(record.position() + bytes());
    }
}
