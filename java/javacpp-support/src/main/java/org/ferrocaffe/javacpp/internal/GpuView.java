package org.ferrocaffe.javacpp.internal;

import java.nio.ByteBuffer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.BlobOps;
import org.ferrocaffe.internal.DeviceOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.Resource;

/** The address of a blob's memory on a GPU, which it keeps allocated. Access from the host throws. */
public final class GpuView extends FloatPointer implements View {
    private final NativeBlob blob;
    private final NativeBlob.Part part;
    private final Resource memory;
    private final long base;

    private GpuView(NativeBlob blob, NativeBlob.Part part, Resource memory) {
        super(Anchor.INSTANCE);
        this.blob = blob;
        this.part = part;
        this.memory = memory;
        base = DeviceOps.get().address(memory);
        address = base;
        limit = blob.count();
        capacity = limit;
    }

    public static FloatPointer of(NativeBlob blob, NativeBlob.Part part, boolean write) {
        return new GpuView(blob, part, DeviceOps.get().view(blob, part == NativeBlob.Part.DIFF, write));
    }

    /** Makes a blob use the memory behind a pointer from {@link #of}. No other address can be checked. */
    public static void lend(NativeBlob borrower, FloatPointer pointer) {
        Pointers.checkOpen(pointer);
        if (!(pointer instanceof GpuView)) {
            throw new IllegalArgumentException("set_gpu_data takes only pointers from a blob's gpu_data or gpu_diff");
        }
        GpuView view = (GpuView) pointer;
        long start = (view.address - view.base) / Float.BYTES + view.position;
        if (start == 0 && view.part == NativeBlob.Part.DATA && view.blob.count() == borrower.count()) {
            Loans.end(borrower);
            BlobOps.get().share(borrower, view.blob, false);
        } else {
            Loans.lend(borrower, Lender.of(FloatView.of(view.blob, view.part, false).position(start)));
        }
    }

    private static IllegalStateException refusal() {
        return new IllegalStateException("the pointer is an address on a GPU; use cpu_data or cpu_diff instead");
    }

    @Override
    public float get(long i) {
        throw refusal();
    }

    @Override
    public FloatPointer get(float[] array, int offset, int length) {
        throw refusal();
    }

    @Override
    public FloatPointer put(long i, float value) {
        throw refusal();
    }

    @Override
    public FloatPointer put(float[] array, int offset, int length) {
        throw refusal();
    }

    @Override
    public <P extends Pointer> P put(Pointer source) {
        throw refusal();
    }

    @Override
    public <P extends Pointer> P fill(int value) {
        throw refusal();
    }

    @Override
    public ByteBuffer remainingBytes(boolean write) {
        throw refusal();
    }

    @Override
    public ByteBuffer asByteBuffer() {
        throw refusal();
    }

    @Override
    public int sizeof() {
        return Float.BYTES;
    }

    @Override
    @SuppressWarnings("unchecked")
    public FloatPointer getPointer(long i) {
        GpuView moved = new GpuView(blob, part, memory);
        moved.address = address + i * sizeof();
        moved.position = position;
        moved.limit = Math.max(0, limit - i);
        moved.capacity = Math.max(0, capacity - i);
        return moved;
    }

    @Override
    public boolean releaseReference() {
        setNull();
        return true;
    }
}
