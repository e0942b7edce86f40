package org.bytedeco.caffe;

import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Fields;

/** The base of the messages of Caffe's schema. They live on the Java heap. */
public class Message extends MessageLite {
    public Message(Pointer p) {
        super(p);
    }

    /** Returns the message as prototxt. */
    public BytePointer DebugString() {
        Fields fields = Fields.of(this);
        return ByteView.of(Engine.get().formatText(fields.typeName(), fields.toBytes()));
    }
}
