package org.bytedeco.caffe;

import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.internal.BlobOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.FloatView;
import org.ferrocaffe.javacpp.internal.GpuView;
import org.ferrocaffe.javacpp.internal.IntView;
import org.ferrocaffe.javacpp.internal.Lender;
import org.ferrocaffe.javacpp.internal.Loans;
import org.ferrocaffe.javacpp.internal.Proxy;

/** An array of floats and its gradient. Values that were never written are zero. */
public class FloatBlob extends Proxy {
    private static final int LEGACY_AXES = 4;

    public FloatBlob(Pointer p) {
        super(p, NativeBlob.class);
    }

    /** Makes an empty blob. */
    public FloatBlob() {
        super(NativeBlob.createEmpty());
    }

    /** Makes an array of empty blobs, among which {@link #position(long)} chooses. The number is not a shape. */
    @SuppressWarnings("this-escape")
    public FloatBlob(long size) {
        this();
        becomeArray(size, NativeBlob::createEmpty);
    }

    public FloatBlob(int[] shape) {
        super(NativeBlob.create(shape));
    }

    public FloatBlob(int num, int channels, int height, int width) {
        this(new int[] {num, channels, height, width});
    }

    private NativeBlob blob() {
        return targetOf(this, NativeBlob.class);
    }

    /** The blob, in agreement with any memory that it has borrowed. */
    NativeBlob settled() {
        return Loans.settle(blob());
    }

    @Override
    @SuppressWarnings("unchecked")
    public FloatBlob position(long index) {
        seek(index);
        return this;
    }

    @Override
    @SuppressWarnings("unchecked")
    public FloatBlob getPointer(long i) {
        FloatBlob moved = new FloatBlob((Pointer) this);
        moved.moveOrigin(i);
        return moved;
    }

    public void Reshape(int[] shape) {
        blob().reshape(shape);
    }

    public void Reshape(int num, int channels, int height, int width) {
        Reshape(new int[] {num, channels, height, width});
    }

    public void Reshape(BlobShape shape) {
        int[] lengths = new int[shape.dim_size()];
        for (int axis = 0; axis < lengths.length; axis++) {
            lengths[axis] = (int) shape.dim(axis);
            if (lengths[axis] != shape.dim(axis)) {
                throw new ShapeException("axis " + axis + " of a blob cannot have the length " + shape.dim(axis));
            }
        }
        Reshape(lengths);
    }

    public void ReshapeLike(FloatBlob other) {
        Reshape(other.blob().shape());
    }

    public IntPointer shape() {
        return IntView.of(blob().shape());
    }

    /** A negative index counts from the end. */
    public int shape(int index) {
        return blob().shape()[CanonicalAxisIndex(index)];
    }

    public int CanonicalAxisIndex(int index) {
        int axes = num_axes();
        if (index < -axes || index >= axes) {
            throw new IndexOutOfBoundsException("a blob of shape " + describeShape() + " has no axis " + index);
        }
        return index < 0 ? index + axes : index;
    }

    public BytePointer shape_string() {
        return ByteView.of(describeShape());
    }

    private String describeShape() {
        StringBuilder text = new StringBuilder();
        for (int length : blob().shape()) {
            text.append(length).append(' ');
        }
        return text + "(" + count() + ")";
    }

    public int num_axes() {
        return blob().shape().length;
    }

    public int count() {
        return blob().count();
    }

    public int count(int startAxis) {
        return count(startAxis, num_axes());
    }

    public int count(int startAxis, int endAxis) {
        return Arrays.stream(blob().shape(), startAxis, endAxis).reduce(1, Math::multiplyExact);
    }

    /** The shape as num, channels, height and width; missing axes have length 1. */
    private int[] legacyShape() {
        int[] shape = blob().shape();
        if (shape.length > LEGACY_AXES) {
            throw new ShapeException("four indices cannot address a blob of shape " + describeShape());
        }
        int[] padded = {1, 1, 1, 1};
        System.arraycopy(shape, 0, padded, 0, shape.length);
        return padded;
    }

    public int num() {
        return legacyShape()[0];
    }

    public int channels() {
        return legacyShape()[1];
    }

    public int height() {
        return legacyShape()[2];
    }

    public int width() {
        return legacyShape()[3];
    }

    /** An axis that the blob lacks has length 1. A negative index counts from the blob's last axis. */
    public int LegacyShape(int index) {
        int[] shape = legacyShape();
        if (index < -LEGACY_AXES || index >= LEGACY_AXES) {
            throw new IndexOutOfBoundsException("four axes do not include axis " + index);
        }
        int axis = index < 0 ? index + num_axes() : index;
        return axis < 0 ? 1 : shape[axis];
    }

    /** Old files give every shape four axes, with ones in front. */
    public boolean ShapeEquals(BlobProto other) {
        if (other.has_num() || other.has_channels() || other.has_height() || other.has_width()) {
            return num_axes() <= LEGACY_AXES && LegacyShape(-4) == other.num() && LegacyShape(-3) == other.channels()
                && LegacyShape(-2) == other.height() && LegacyShape(-1) == other.width();
        }
        int[] shape = blob().shape();
        return shape.length == other.shape().dim_size()
            && IntStream.range(0, shape.length).allMatch(axis -> shape[axis] == other.shape().dim(axis));
    }

    public int offset(int n) {
        return offset(n, 0, 0, 0);
    }

    /** As in Caffe, an index may equal its axis's length, which gives the end of a range. */
    public int offset(int n, int c, int h, int w) {
        int[] indices = {n, c, h, w};
        int[] shape = legacyShape();
        long offset = 0;
        for (int axis = 0; axis < LEGACY_AXES; axis++) {
            if (indices[axis] < 0 || indices[axis] > shape[axis]) {
                throw new IndexOutOfBoundsException(Arrays.toString(indices) + " is outside " + describeShape());
            }
            offset = offset * shape[axis] + indices[axis];
        }
        return Math.toIntExact(offset);
    }

    /** Missing trailing indices are 0. */
    public int offset(int[] indices) {
        int[] shape = blob().shape();
        boolean inside = indices.length <= shape.length;
        int offset = 0;
        for (int axis = 0; inside && axis < shape.length; axis++) {
            int index = axis < indices.length ? indices[axis] : 0;
            inside = index >= 0 && index < shape[axis];
            offset = offset * shape[axis] + index;
        }
        if (!inside) {
            throw new IndexOutOfBoundsException(Arrays.toString(indices) + " is outside " + describeShape());
        }
        return offset;
    }

    public float data_at(int[] indices) {
        return cpu_data().get(offset(indices));
    }

    public float diff_at(int[] indices) {
        return cpu_diff().get(offset(indices));
    }

    public float data_at(int n, int c, int h, int w) {
        return cpu_data().get(offset(n, c, h, w));
    }

    public float diff_at(int n, int c, int h, int w) {
        return cpu_diff().get(offset(n, c, h, w));
    }

    /** Returns a checked view, which stays up to date across passes and notices writes. */
    public FloatPointer cpu_data() {
        return FloatView.of(settled(), NativeBlob.Part.DATA, false);
    }

    public FloatPointer mutable_cpu_data() {
        return FloatView.of(settled(), NativeBlob.Part.DATA, true);
    }

    public FloatPointer cpu_diff() {
        return FloatView.of(settled(), NativeBlob.Part.DIFF, false);
    }

    public FloatPointer mutable_cpu_diff() {
        return FloatView.of(settled(), NativeBlob.Part.DIFF, true);
    }

    public SyncedMemory data() {
        return new SyncedMemory(blob(), NativeBlob.Part.DATA);
    }

    public SyncedMemory diff() {
        return new SyncedMemory(blob(), NativeBlob.Part.DIFF);
    }

    public void CopyFrom(FloatBlob source) {
        CopyFrom(source, false, false);
    }

    public void CopyFrom(FloatBlob source, boolean copyDiff, boolean reshape) {
        settled().copyFrom(Loans.settle(targetOf(source, NativeBlob.class)), copyDiff, reshape);
        settled();
    }

    /** Borrows the memory from the position on. Changes cross in both directions at every call and pass. */
    public void set_cpu_data(FloatPointer data) {
        Loans.lend(blob(), Lender.of(data));
    }

    public void set_cpu_data(FloatBuffer data) {
        Loans.lend(blob(), Lender.of(data));
    }

    /** Copies the values. */
    public void set_cpu_data(float[] data) {
        int count = count();
        if (data.length < count) {
            throw new IllegalArgumentException(count + " floats are needed for the blob, but there are " + data.length);
        }
        Loans.end(blob());
        mutable_cpu_data().put(data, 0, count);
    }

    /** Returns an address on the chosen GPU. Access from the host throws. */
    public FloatPointer gpu_data() {
        return GpuView.of(settled(), NativeBlob.Part.DATA, false);
    }

    public FloatPointer mutable_gpu_data() {
        return GpuView.of(settled(), NativeBlob.Part.DATA, true);
    }

    public FloatPointer gpu_diff() {
        return GpuView.of(blob(), NativeBlob.Part.DIFF, false);
    }

    public FloatPointer mutable_gpu_diff() {
        return GpuView.of(blob(), NativeBlob.Part.DIFF, true);
    }

    /** Borrows another blob's memory, given as one of its GPU pointers. */
    public void set_gpu_data(FloatPointer data) {
        GpuView.lend(blob(), data);
    }

    /** A buffer or an array is on the host, so this is {@code set_cpu_data}. */
    public void set_gpu_data(FloatBuffer data) {
        set_cpu_data(data);
    }

    public void set_gpu_data(float[] data) {
        set_cpu_data(data);
    }

    public void ShareData(FloatBlob other) {
        BlobOps.get().share(blob(), other.settled(), false);
        Loans.end(blob());
    }

    public void ShareDiff(FloatBlob other) {
        BlobOps.get().share(blob(), other.blob(), true);
    }

    public void FromProto(BlobProto proto) {
        FromProto(proto, true);
    }

    public void FromProto(BlobProto proto, boolean reshape) {
        BlobOps.get().fromProto(settled(), Fields.of(proto).toBytes(), reshape);
        settled();
    }

    public void ToProto(BlobProto proto) {
        ToProto(proto, false);
    }

    public void ToProto(BlobProto proto, boolean writeDiff) {
        Fields.of(proto).replace(BlobOps.get().toProto(settled(), writeDiff));
    }

    /** Subtracts the diff from the data. */
    public void Update() {
        BlobOps.get().update(settled());
        settled();
    }

    public void scale_data(float factor) {
        BlobOps.get().scale(settled(), false, factor);
        settled();
    }

    public void scale_diff(float factor) {
        BlobOps.get().scale(blob(), true, factor);
    }

    public float asum_data() {
        return BlobOps.get().sum(settled(), false, false);
    }

    public float asum_diff() {
        return BlobOps.get().sum(blob(), true, false);
    }

    public float sumsq_data() {
        return BlobOps.get().sum(settled(), false, true);
    }

    public float sumsq_diff() {
        return BlobOps.get().sum(blob(), true, true);
    }
}
