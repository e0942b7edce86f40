package org.bytedeco.caffe;

import org.bytedeco.caffe.global.caffe;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.javacpp.internal.Database;
import org.ferrocaffe.javacpp.internal.Pointers;
import org.ferrocaffe.javacpp.internal.Proxy;

/** An LMDB or a LevelDB, from {@code GetDB}. */
public class DB extends Proxy {
    public DB(Pointer p) {
        super(p, Database.class);
    }

    private Database database() {
        return targetOf(this, Database.class);
    }

    /** The mode is {@code READ}, {@code WRITE} or {@code NEW}. */
    public void Open(String source, int mode) {
        if (mode < caffe.READ || mode > caffe.NEW) {
            throw new IllegalArgumentException("the mode must be READ, WRITE or NEW, not " + mode);
        }
        database().open(Pointers.text(source), mode != caffe.READ, mode == caffe.NEW);
    }

    public void Close() {
        database().close();
    }

    public Cursor NewCursor() {
        return new Cursor(database().newCursor());
    }

    public Transaction NewTransaction() {
        return new Transaction(proxyTo(database().newBatch()));
    }

    @Override
    public void deallocate(boolean deallocate) {
        if (deallocate && !isNull()) {
            Close();
        }
        super.deallocate(deallocate);
    }
}
