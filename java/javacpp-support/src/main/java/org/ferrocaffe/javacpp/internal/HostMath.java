package org.ferrocaffe.javacpp.internal;

import java.util.Locale;
import java.util.function.DoubleBinaryOperator;
import java.util.function.DoubleUnaryOperator;
import org.ferrocaffe.internal.BlobOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.HostBuffer;
import org.ferrocaffe.internal.NativeBlob;

/**
 * Caffe's math functions, on a caller's arrays, buffers or pointers. Every length is checked before anything is
 * written. A result may be stored over an operand.
 */
public final class HostMath {
    /** The values of CBLAS_TRANSPOSE. */
    public static final int NO_TRANSPOSE = 111;
    private static final int CONJUGATE_TRANSPOSE = 113;

    private HostMath() {}

    public static void set(int n, float value, Lender y) {
        map(n, y, y, unused -> value);
    }

    public static void map(int n, Lender a, Lender y, DoubleUnaryOperator function) {
        zip(n, a, null, y, (value, unused) -> function.applyAsDouble(value));
    }

    /** Without a second operand, the function gets zeros for it. */
    public static void zip(int n, Lender a, Lender b, Lender y, DoubleBinaryOperator function) {
        check(n, a, "an operand");
        check(n, b == null ? a : b, "an operand");
        checkResult(n, y);
        float[] first = new float[Math.min(n, Mirror.CHUNK)];
        float[] second = new float[first.length];
        for (long start = 0; start < n; start += first.length) {
            int length = (int) Math.min(first.length, n - start);
            a.read(start, first, length);
            if (b != null) {
                b.read(start, second, length);
            }
            for (int i = 0; i < length; i++) {
                first[i] = (float) function.applyAsDouble(first[i], second[i]);
            }
            y.write(start, first, length);
        }
    }

    /** As in BLAS, a factor of 0 discards what {@code y} held, even if that is no number. */
    public static void axpby(int n, float alpha, Lender x, float beta, Lender y) {
        zip(n, x, y, y, (a, b) -> alpha * a + (beta == 0 ? 0 : beta * b));
    }

    public static float dot(int n, Lender x, int xStride, Lender y, int yStride) {
        float[] first = strided(n, x, xStride);
        float[] second = strided(n, y, yStride);
        double sum = 0;
        for (int i = 0; i < n; i++) {
            sum += (double) first[i] * second[i];
        }
        return (float) sum;
    }

    /** As in BLAS, a negative stride starts at the far end. */
    private static float[] strided(int n, Lender x, int stride) {
        checkCount(n);
        float[] span = read(n == 0 ? 0 : (n - 1) * Math.abs((long) stride) + 1, x);
        if (stride == 1) {
            return span;
        }
        float[] values = new float[n];
        for (int i = 0; i < n; i++) {
            values[i] = span[stride < 0 ? (i + 1 - n) * stride : i * stride];
        }
        return values;
    }

    public static float asum(int n, Lender x) {
        double sum = 0;
        for (float value : read(n, x)) {
            sum += Math.abs(value);
        }
        return (float) sum;
    }

    /** Whether a CBLAS_TRANSPOSE transposes. */
    public static boolean transposes(int code) {
        if (code < NO_TRANSPOSE || code > CONJUGATE_TRANSPOSE) {
            throw new IllegalArgumentException("expected CblasNoTrans (111) or CblasTrans (112), not " + code);
        }
        return code != NO_TRANSPOSE;
    }

    /** A row-major matrix as a factor of a product: it has so many rows and columns once it is transposed. */
    public static final class Factor {
        private final float[] values;
        private final int rows;
        private final int columns;

        public Factor(Lender stored, boolean transposed, int rows, int columns) {
            checkCount(Math.min(rows, columns));
            float[] given = read((long) rows * columns, stored);
            this.rows = rows;
            this.columns = columns;
            values = transposed ? new float[given.length] : given;
            for (int i = 0; transposed && i < given.length; i++) {
                values[i % rows * columns + i / rows] = given[i];
            }
        }
    }

    /** {@code c = alpha * a * b + beta * c}. */
    public static void multiply(float alpha, Factor a, Factor b, float beta, Lender c) {
        int width = b.columns;
        checkResult((long) a.rows * width, c);
        float[] row = new float[width];
        for (int i = 0; i < a.rows; i++) {
            double[] sums = new double[width];
            for (int k = 0; k < a.columns; k++) {
                double factor = a.values[i * a.columns + k];
                for (int j = 0; j < width; j++) {
                    sums[j] += factor * b.values[k * width + j];
                }
            }
            c.read((long) i * width, row, width);
            for (int j = 0; j < width; j++) {
                row[j] = (float) (alpha * sums[j] + (beta == 0 ? 0 : beta * row[j]));
            }
            c.write((long) i * width, row, width);
        }
    }

    public static void uniform(int n, float min, float max, Lender y) {
        checkResult(n, y);
        y.write(0, draw(n, "type: 'uniform' min: %s max: %s", min, max), n);
    }

    public static void gaussian(int n, float mean, float std, Lender y) {
        checkResult(n, y);
        y.write(0, draw(n, "type: 'gaussian' mean: %s std: %s", mean, std), n);
    }

    public static int[] bernoulli(int n, float p) {
        if (!(p >= 0 && p <= 1)) {
            throw new IllegalArgumentException("a probability must lie between 0 and 1, not " + p);
        }
        float[] draws = draw(n, "type: 'uniform' min: %s max: %s", 0, 1);
        int[] outcomes = new int[n];
        for (int i = 0; i < n; i++) {
            outcomes[i] = draws[i] < p ? 1 : 0;
        }
        return outcomes;
    }

    /** The numbers are a filler's, so the thread's seed decides them. */
    private static float[] draw(int n, String filler, float first, float second) {
        String text = String.format(Locale.ROOT, filler, first, second);
        try (NativeBlob blob = NativeBlob.create(new int[] {n})) {
            BlobOps.get().fill(blob, Engine.get().parseText("FillerParameter", Pointers.bytes(text)));
            return blob.toArray(NativeBlob.Part.DATA);
        }
    }

    private static float[] read(long n, Lender x) {
        check(n, x, "an operand");
        HostBuffer.checkRange(0, n, Integer.MAX_VALUE);
        float[] values = new float[(int) n];
        x.read(0, values, values.length);
        return values;
    }

    private static void checkResult(long n, Lender y) {
        check(n, y, "the result");
        if (y.isReadOnly()) {
            throw new IllegalArgumentException("the buffer for the result is read-only");
        }
    }

    private static void check(long n, Lender x, String what) {
        checkCount(n);
        x.require(n, what);
    }

    private static void checkCount(long n) {
        if (n < 0) {
            throw new IllegalArgumentException("a count cannot be negative: " + n);
        }
    }
}
