package org.bytedeco.caffe;

import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Fields;

/** The base of the messages of Caffe's schema. They live on the Java heap. */
public class Message extends MessageLite {
    public Message(Pointer p) {
        super(p);
    }

    @Override
    public Message New() {
        return new Message(super.New());
    }

    /** The other must be of the same type, here and below. */
    public void CopyFrom(Message from) {
        Fields.of(this).copyFrom(Fields.of(from));
    }

    public void MergeFrom(Message from) {
        CheckTypeAndMergeFrom(from);
    }

    public void CheckInitialized() {
        if (!IsInitialized()) {
            throw new DefinitionException("the " + Fields.of(this).typeName() + " lacks required fields: "
                + InitializationErrorString().getString());
        }
    }

    public void FindInitializationErrors(StringVector errors) {
        Fields.of(this).missingFields().forEach(errors::push_back);
    }

    public void DiscardUnknownFields() {
        Fields.of(this).discardUnknownFields();
    }

    /** Returns the message as prototxt. */
    public BytePointer DebugString() {
        Fields fields = Fields.of(this);
        return ByteView.of(Engine.get().formatText(fields.typeName(), fields.toBytes()));
    }

    /** The same on one line. */
    public BytePointer ShortDebugString() {
        return ByteView.of(DebugString().getString().replaceAll("\n *", " ").trim());
    }

    public BytePointer Utf8DebugString() {
        return DebugString();
    }

    public void PrintDebugString() {
        System.out.print(DebugString().getString());
    }
}
