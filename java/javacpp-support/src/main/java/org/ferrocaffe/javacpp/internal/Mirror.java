package org.ferrocaffe.javacpp.internal;

import org.ferrocaffe.internal.HostBuffer;
import org.ferrocaffe.internal.NativeBlob;

/** Makes a blob's data and lent memory look like one array, by carrying each side's changes to the other. */
final class Mirror {
    static final int CHUNK = 4096;

    private final NativeBlob blob;
    private final Lender lender;
    private final int size;
    /** What both sides held after the latest exchange. */
    private final NativeBlob agreed;

    Mirror(NativeBlob blob, Lender lender) {
        this.blob = blob;
        this.lender = lender;
        size = blob.count();
        lender.require(size, "the blob");
        agreed = NativeBlob.create(new int[] {size});
        copy(lender, 0, size, agreed);
        copy(lender, 0, size, blob);
    }

    /** Copies a range of lent floats to the same place in a blob. */
    static void copy(Lender lender, int start, int length, NativeBlob blob) {
        HostBuffer memory = blob.host(NativeBlob.Part.DATA, true);
        float[] chunk = new float[Math.min(CHUNK, length)];
        for (int done = 0; done < length; ) {
            int part = Math.min(CHUNK, length - done);
            lender.read(start + done, chunk, part);
            memory.put(start + done, chunk, 0, part);
            done += part;
        }
    }

    /** Returns false once the blob has grown beyond the lent memory, which ends the loan as it does in Caffe. */
    boolean exchange() {
        int count = blob.count();
        if (count > size) {
            close();
            return false;
        }
        HostBuffer ownMemory = blob.host(NativeBlob.Part.DATA, false);
        HostBuffer agreedMemory = agreed.host(NativeBlob.Part.DATA, true);
        float[] own = new float[Math.min(CHUNK, count)];
        float[] lent = new float[own.length];
        float[] old = new float[own.length];
        for (int start = 0; start < count; ) {
            int length = Math.min(CHUNK, count - start);
            ownMemory.get(start, own, 0, length);
            agreedMemory.get(start, old, 0, length);
            lender.read(start, lent, length);
            boolean lenderChanged = differ(lent, old, length);
            if (differ(own, old, length)) {
                for (int i = 0; i < length; i++) {
                    lent[i] = differ(lent[i], old[i]) ? lent[i] : own[i];
                }
                lender.write(start, lent, length);
                agreedMemory.put(start, lent, 0, length);
            }
            if (lenderChanged) {
                ownMemory.put(start, lent, 0, length);
                agreedMemory.put(start, lent, 0, length);
            }
            start += length;
        }
        return true;
    }

    private static boolean differ(float[] first, float[] second, int length) {
        for (int i = 0; i < length; i++) {
            if (differ(first[i], second[i])) {
                return true;
            }
        }
        return false;
    }

    private static boolean differ(float first, float second) {
        return Float.floatToRawIntBits(first) != Float.floatToRawIntBits(second);
    }

    void close() {
        agreed.close();
    }
}
