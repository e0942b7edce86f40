package org.bytedeco.caffe;

import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.javacpp.internal.Database;
import org.ferrocaffe.javacpp.internal.Pointers;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Records that reach a database together. */
public class Transaction extends Proxy {
    public Transaction(Pointer p) {
        super(p, Database.Batch.class);
    }

    public void Put(String key, String value) {
        targetOf(this, Database.Batch.class).put(Pointers.bytes(Pointers.text(key)), Pointers.bytes(value));
    }

    /** Takes any bytes, such as a message's {@code SerializeAsString()}. */
    public void Put(BytePointer key, BytePointer value) {
        targetOf(this, Database.Batch.class).put(Pointers.bytes(key), Pointers.bytes(value));
    }

    public void Commit() {
        targetOf(this, Database.Batch.class).commit();
    }
}
