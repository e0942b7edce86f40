package org.bytedeco.caffe;

import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.javacpp.internal.FloatView;
import org.ferrocaffe.javacpp.internal.GpuView;
import org.ferrocaffe.javacpp.internal.Loans;
import org.ferrocaffe.javacpp.internal.Proxy;

/** A blob's data or diff. It follows the blob through a {@code Reshape}. */
public class SyncedMemory extends Proxy {
    private static final class Target {
        private final NativeBlob blob;
        private final NativeBlob.Part part;

        Target(NativeBlob blob, NativeBlob.Part part) {
            this.blob = blob;
            this.part = part;
        }
    }

    public SyncedMemory(Pointer p) {
        super(p, Target.class);
    }

    SyncedMemory(NativeBlob blob, NativeBlob.Part part) {
        this(proxyTo(new Target(blob, part)));
    }

    private Pointer view(boolean gpu, boolean write) {
        Target memory = targetOf(this, Target.class);
        NativeBlob blob = Loans.settle(memory.blob);
        return gpu ? GpuView.of(blob, memory.part, write) : FloatView.of(blob, memory.part, write);
    }

    public Pointer cpu_data() {
        return view(false, false);
    }

    public Pointer mutable_cpu_data() {
        return view(false, true);
    }

    public Pointer gpu_data() {
        return view(true, false);
    }

    public Pointer mutable_gpu_data() {
        return view(true, true);
    }

    /** In bytes. */
    public long size() {
        return (long) targetOf(this, Target.class).blob.count() * Float.BYTES;
    }
}
