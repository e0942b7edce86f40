package org.ferrocaffe.javacpp.internal;

import java.nio.BufferUnderflowException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.javacpp.internal.MessageType.Field;
import org.ferrocaffe.javacpp.internal.MessageType.Kind;

/** Reads protobuf's wire format. The schema has no cycles, so it bounds the recursion. */
final class WireReader {
    private WireReader() {}

    static void merge(byte[] wire, Fields into) {
        try {
            readMessage(ByteBuffer.wrap(wire).order(ByteOrder.LITTLE_ENDIAN), into);
        } catch (BufferUnderflowException e) {
            throw new DefinitionException("the bytes of a " + into.type.name + " end inside a field");
        }
    }

    private static void readMessage(ByteBuffer in, Fields into) {
        while (in.hasRemaining()) {
            int start = in.position();
            long tag = readVarint(in);
            long number = tag >>> WireType.BITS;
            if (number < 1 || number > Integer.MAX_VALUE) {
                throw new DefinitionException("a " + into.type.name + " cannot have the field number " + number);
            }
            int wireType = (int) tag & (1 << WireType.BITS) - 1;
            int at = into.type.positionOf((int) number);
            if (at < 0 || !readField(in, wireType, into, at)) {
                skip(in, wireType);
                into.addUnknownField(in.array(), in.arrayOffset() + start, in.position() - start);
            }
        }
    }

    /** Returns false, having read nothing, if the field cannot be framed this way. */
    private static boolean readField(ByteBuffer in, int wireType, Fields into, int at) {
        Field field = into.type.fields[at];
        if (wireType != WireType.of(field.kind)) {
            boolean packed = field.isRepeated() && wireType == WireType.DELIMITED;
            if (packed) {
                readPacked(readBlock(in), into, at);
            }
            return packed;
        }
        if (field.kind == Kind.MESSAGE) {
            readMessage(readBlock(in), field.isRepeated() ? into.addChild(at) : into.mutableChild(at));
        } else if (field.isRepeated()) {
            into.add(at, readValue(in, field.kind));
        } else {
            into.set(at, readValue(in, field.kind));
        }
        return true;
    }

    private static void readPacked(ByteBuffer block, Fields into, int at) {
        Kind kind = into.type.fields[at].kind;
        if (kind == Kind.FLOAT && block.remaining() % Float.BYTES == 0) {
            ((FloatList) into.list(at)).append(block.asFloatBuffer());
            return;
        }
        while (block.hasRemaining()) {
            into.add(at, readValue(block, kind));
        }
    }

    private static Object readValue(ByteBuffer in, Kind kind) {
        switch (kind) {
            case INT32:
            case UINT32:
                return (int) readVarint(in);
            case INT64:
                return readVarint(in);
            case BOOL:
                return readVarint(in) != 0;
            case FLOAT:
                return in.getFloat();
            case DOUBLE:
                return in.getDouble();
            default:
                ByteBuffer block = readBlock(in);
                byte[] bytes = new byte[block.remaining()];
                block.get(bytes);
                return bytes;
        }
    }

    private static void skip(ByteBuffer in, int wireType) {
        switch (wireType) {
            case WireType.VARINT:
                readVarint(in);
                break;
            case WireType.FIXED64:
                in.getLong();
                break;
            case WireType.DELIMITED:
                readBlock(in);
                break;
            case WireType.FIXED32:
                in.getInt();
                break;
            default:
                throw new DefinitionException("a message cannot hold the wire type " + wireType);
        }
    }

    private static ByteBuffer readBlock(ByteBuffer in) {
        long length = readVarint(in);
        if (length < 0 || length > in.remaining()) {
            throw new BufferUnderflowException();
        }
        ByteBuffer block = in.slice().order(ByteOrder.LITTLE_ENDIAN);
        block.limit((int) length);
        in.position(in.position() + (int) length);
        return block;
    }

    private static long readVarint(ByteBuffer in) {
        long value = 0;
        for (int shift = 0; shift < Long.SIZE; shift += 7) {
            byte next = in.get();
            value |= (next & 0x7FL) << shift;
            if (next >= 0) {
                return value;
            }
        }
        throw new DefinitionException("a number in a message is longer than ten bytes");
    }
}
