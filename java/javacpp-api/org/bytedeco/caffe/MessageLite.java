package org.bytedeco.caffe;

import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.Pointers;
import org.ferrocaffe.javacpp.internal.Proxy;

/** The binary form of a message. */
public class MessageLite extends Proxy {
    public MessageLite(Pointer p) {
        super(p, Fields.class);
    }

    public BytePointer GetTypeName() {
        return ByteView.of("caffe." + Fields.of(this).typeName());
    }

    public void Clear() {
        Fields.of(this).clear();
    }

    public boolean IsInitialized() {
        return Fields.of(this).isInitialized();
    }

    public int ByteSize() {
        return Fields.of(this).byteSize();
    }

    public BytePointer SerializeAsString() {
        return ByteView.of(Fields.of(this).toBytes());
    }

    public boolean SerializeToArray(Pointer data, int size) {
        byte[] wire = Fields.of(this).toBytes();
        if (wire.length > size) {
            return false;
        }
        Pointers.write(data, wire);
        return true;
    }

    public boolean ParseFromString(String data) {
        return Fields.of(this).tryReplace(Pointers.bytes(data));
    }

    public boolean ParseFromString(BytePointer data) {
        return Fields.of(this).tryReplace(Pointers.bytes(data));
    }

    public boolean ParseFromArray(Pointer data, int size) {
        return Fields.of(this).tryReplace(Pointers.read(data, size));
    }
}
