package org.ferrocaffe.javacpp.internal;

/** How protobuf frames a value. */
final class WireType {
    static final int VARINT = 0;
    static final int FIXED64 = 1;
    static final int DELIMITED = 2;
    static final int FIXED32 = 5;

    static final int BITS = 3;

    private WireType() {}

    static int of(MessageType.Kind kind) {
        switch (kind) {
            case FLOAT:
                return FIXED32;
            case DOUBLE:
                return FIXED64;
            case STRING:
            case BYTES:
            case MESSAGE:
                return DELIMITED;
            default:
                return VARINT;
        }
    }
}
