package org.bytedeco.caffe;

import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.Resource;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Reads a database in the order of its keys. It starts on the first record. */
public class Cursor extends Proxy {
    public Cursor(Pointer p) {
        super(checkKind(p, Cursor.class), Resource.class);
    }

    Cursor(Resource created) {
        super(created);
    }

    private Resource cursor() {
        return targetOf(this, Resource.class);
    }

    public void SeekToFirst() {
        DataOps.get().advance(cursor(), true);
    }

    public void Next() {
        DataOps.get().advance(cursor(), false);
    }

    public boolean valid() {
        return DataOps.get().hasRecord(cursor());
    }

    public BytePointer key() {
        return ByteView.of(DataOps.get().record(cursor(), true));
    }

    public BytePointer value() {
        return ByteView.of(DataOps.get().record(cursor(), false));
    }
}
