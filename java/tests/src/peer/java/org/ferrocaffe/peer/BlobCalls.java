package org.ferrocaffe.peer;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import org.bytedeco.caffe.BlobProto;
import org.bytedeco.caffe.FillerParameter;
import org.bytedeco.caffe.FloatBilinearFiller;
import org.bytedeco.caffe.FloatBlob;
import org.bytedeco.caffe.global.caffe;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.IntPointer;

/** Blobs, and the math functions on every kind of array. */
final class BlobCalls {
    private static final int PLAIN = 111;
    private static final int TRANSPOSED = 112;

    private BlobCalls() {}

    private static int[] shape() {
        return Calls.RANDOM.ints(Calls.between(0, 4), 1, 4).toArray();
    }

    static void run() {
        FloatBlob[] blobs = {Calls.fill(new FloatBlob(shape())), Calls.fill(new FloatBlob(new IntPointer(2, 3)))};
        for (int call = 0; call < 40; call++) {
            int which = Calls.RANDOM.nextInt(2);
            int kind = Calls.RANDOM.nextInt(10);
            change(kind, blobs[which], blobs[1 - which]);
            Calls.printData("blob call " + kind, blobs[which]);
            Calls.printDiff("blob call " + kind, blobs[which]);
        }
        for (int call = 0; call < 4; call++) {
            computeElements(Calls.between(1, 9));
            multiply(Calls.between(1, 4), Calls.between(1, 4), Calls.between(1, 4));
        }
        FloatBlob array = new FloatBlob(3L);
        array.position(2).Reshape(1, 2, 3, 4);
        Calls.print("array", array.position(1).count(), array.position(2).count(), array.position(), array.limit());
    }

    private static void change(int kind, FloatBlob blob, FloatBlob other) {
        BlobProto message = new BlobProto();
        switch (kind) {
            case 0:
                blob.Reshape(shape());
                break;
            case 1:
                Calls.fill(blob).mutable_cpu_diff().put(Calls.floats(blob.count()));
                break;
            case 2:
                blob.scale_data(Calls.floats(1)[0]);
                blob.scale_diff(Calls.floats(1)[0]);
                break;
            case 3:
                blob.Update();
                break;
            case 4:
                blob.CopyFrom(other, Calls.RANDOM.nextBoolean(), true);
                break;
            case 5:
                other.ToProto(message, Calls.RANDOM.nextBoolean());
                Calls.print("ShapeEquals", blob.ShapeEquals(message), other.ShapeEquals(message));
                blob.FromProto(message);
                break;
            case 6:
                message.set_num(blob.LegacyShape(-4));
                message.set_channels(blob.LegacyShape(-3));
                message.set_height(blob.LegacyShape(-2));
                message.set_width(blob.LegacyShape(-1));
                Calls.print("axes", Calls.text(message.ShortDebugString()), blob.LegacyShape(Calls.between(0, 3)));
                Calls.print("legacy shape",
                    blob.ShapeEquals(message), other.ShapeEquals(message), blob.offset(blob.num() - 1, 1, 0, 1));
                break;
            case 7:
                Calls.printFloats("sums", blob.asum_data(), blob.asum_diff(), blob.sumsq_data(), blob.sumsq_diff());
                break;
            case 8:
                caffe.caffe_axpy_float(blob.count(), 0.5f, blob.cpu_diff(), blob.mutable_cpu_data());
                caffe.caffe_memset(Float.BYTES, 0, blob.diff().mutable_cpu_data());
                break;
            default:
                FillerParameter filler = new FillerParameter();
                filler.set_value(Calls.floats(1)[0]);
                caffe.GetFloatFiller(filler).Fill(blob);
                // For widths such as 2 and 3 the preset has a lopsided filter, which Caffe has corrected since.
                int width = Calls.between(4, 5);
                other.Reshape(1, 2, width, width);
                new FloatBilinearFiller(filler).Fill(other);
                Calls.printData("bilinear", other);
        }
    }

    private static void computeElements(int n) {
        float[] a = Calls.floats(n);
        float[] y = Calls.floats(n);
        float alpha = Calls.floats(1)[0];
        FloatPointer b = new FloatPointer(Calls.floats(n + 2)).position(2);
        FloatPointer z = new FloatPointer(Calls.floats(n));
        FloatBuffer w = ByteBuffer.allocateDirect(n * Float.BYTES).order(ByteOrder.nativeOrder()).asFloatBuffer();
        Runnable[] calls = {
            () -> caffe.caffe_cpu_axpby_float(n, alpha, a, 0.25f, y),
            () -> caffe.caffe_mul_float(n, b, z, z),
            () -> caffe.caffe_add_float(n, a, y, y),
            () -> caffe.caffe_sub_float(n, z, b, z),
            () -> caffe.caffe_div_float(n, y, a, y),
            () -> caffe.caffe_set_float(n - 1, alpha, w),
            () -> caffe.caffe_exp_float(n, w, w),
            () -> caffe.caffe_log_float(n, w, w),
            () -> caffe.caffe_abs_float(n, b, z),
            () -> caffe.caffe_powx_float(n, z, 0.5f, z),
            () -> caffe.caffe_sqr_float(n, a, y),
            () -> caffe.caffe_add_scalar_float(n, alpha, y),
            () -> caffe.caffe_scal_float(n, alpha, z),
            () -> caffe.caffe_cpu_scale_float(n, alpha, a, y),
            () -> caffe.caffe_copy_float(n, b, z),
        };
        for (int call = 0; call < calls.length; call++) {
            calls[call].run();
            Calls.printFloats("array after " + call, y);
            Calls.printFloats("pointer after " + call, z, n);
            Calls.printFloats("buffer after " + call, w.get(0), w.get(n - 1));
        }
        Calls.printFloats("reductions", caffe.caffe_cpu_dot_float(n, a, y), caffe.caffe_cpu_asum_float(n, b),
            caffe.caffe_cpu_strided_dot_float(n / 2, a, 2, y, -1));
        Calls.print("scalars", caffe.caffe_sign_float(alpha), caffe.caffe_nextafter_float(alpha));
    }

    private static void multiply(int m, int n, int k) {
        int first = Calls.between(PLAIN, TRANSPOSED);
        float[] c = Calls.floats(m * n);
        caffe.caffe_cpu_gemm_float(first, Calls.between(PLAIN, TRANSPOSED), m, n, k, 2, Calls.floats(m * k),
            Calls.floats(k * n), 0.5f, c);
        Calls.printFloats("gemm", c);
        float[] y = Calls.floats(first == PLAIN ? m : n);
        caffe.caffe_cpu_gemv_float(first, m, n, 2, c, Calls.floats(first == PLAIN ? n : m), 0.5f, y);
        Calls.printFloats("gemv", y);
    }
}
