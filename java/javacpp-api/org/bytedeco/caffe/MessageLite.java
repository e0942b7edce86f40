package org.bytedeco.caffe;

import java.nio.ByteBuffer;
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

    /** Makes an empty message of the same type. */
    public MessageLite New() {
        return new MessageLite(Fields.create(Fields.of(this).typeName()).proxy());
    }

    public void CheckTypeAndMergeFrom(MessageLite other) {
        Fields.of(this).mergeFrom(Fields.of(other));
    }

    public boolean IsInitialized() {
        return Fields.of(this).missingFields().isEmpty();
    }

    /** Lists the required fields that are unset. */
    public BytePointer InitializationErrorString() {
        return ByteView.of(String.join(", ", Fields.of(this).missingFields()));
    }

    public int ByteSize() {
        return Fields.of(this).byteSize();
    }

    public long ByteSizeLong() {
        return ByteSize();
    }

    public int GetCachedSize() {
        return ByteSize();
    }

    // Writing never fails for a missing field, so each partial form is the plain one.

    public BytePointer SerializeAsString() {
        return ByteView.of(Fields.of(this).toBytes());
    }

    public BytePointer SerializePartialAsString() {
        return SerializeAsString();
    }

    /** A pointer that is null or too small gets new memory. */
    public boolean SerializeToString(BytePointer output) {
        ByteView.assign(output, Fields.of(this).toBytes());
        return true;
    }

    public boolean SerializePartialToString(BytePointer output) {
        return SerializeToString(output);
    }

    public boolean AppendToString(BytePointer output) {
        byte[] start = Pointers.bytes(output);
        byte[] wire = Fields.of(this).toBytes();
        ByteView.assign(output, ByteBuffer.allocate(start.length + wire.length).put(start).put(wire).array());
        return true;
    }

    public boolean AppendPartialToString(BytePointer output) {
        return AppendToString(output);
    }

    public boolean SerializeToArray(Pointer data, int size) {
        byte[] wire = Fields.of(this).toBytes();
        if (wire.length > size) {
            return false;
        }
        Pointers.write(data, wire);
        return true;
    }

    public boolean SerializePartialToArray(Pointer data, int size) {
        return SerializeToArray(data, size);
    }

    // Reading. Only a partial form accepts a message that lacks a required field.

    public boolean ParseFromString(String data) {
        return ParsePartialFromString(data) && IsInitialized();
    }

    public boolean ParseFromString(BytePointer data) {
        return ParsePartialFromString(data) && IsInitialized();
    }

    public boolean ParsePartialFromString(String data) {
        return Fields.of(this).tryReplace(Pointers.bytes(data));
    }

    public boolean ParsePartialFromString(BytePointer data) {
        return Fields.of(this).tryReplace(Pointers.bytes(data));
    }

    public boolean MergeFromString(String data) {
        return Fields.of(this).tryMerge(Pointers.bytes(data)) && IsInitialized();
    }

    public boolean MergeFromString(BytePointer data) {
        return Fields.of(this).tryMerge(Pointers.bytes(data)) && IsInitialized();
    }

    public boolean ParseFromArray(Pointer data, int size) {
        return ParsePartialFromArray(data, size) && IsInitialized();
    }

    public boolean ParsePartialFromArray(Pointer data, int size) {
        return Fields.of(this).tryReplace(Pointers.read(data, size));
    }
}
