package org.ferrocaffe.javacpp.internal;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.List;
import java.util.function.Consumer;
import org.ferrocaffe.javacpp.internal.MessageType.Field;
import org.ferrocaffe.javacpp.internal.MessageType.Kind;

/** Writes protobuf's wire format. Without a buffer it only counts, so sizes and contents cannot disagree. */
final class WireWriter {
    private static final long LARGEST_ARRAY = Integer.MAX_VALUE - 8;

    private final ByteBuffer out;
    private long counted;

    private WireWriter(ByteBuffer out) {
        this.out = out;
    }

    static byte[] encode(Fields message) {
        byte[] wire = new byte[checkedSize(message)];
        new WireWriter(ByteBuffer.wrap(wire).order(ByteOrder.LITTLE_ENDIAN)).writeMessage(message);
        return wire;
    }

    static int checkedSize(Fields message) {
        long size = measure(counter -> counter.writeMessage(message));
        if (size > LARGEST_ARRAY) {
            throw new IllegalStateException("a " + message.type.name + " of " + size + " bytes exceeds 2 GiB");
        }
        return (int) size;
    }

    private static long measure(Consumer<WireWriter> contents) {
        WireWriter counter = new WireWriter(null);
        contents.accept(counter);
        return counter.counted;
    }

    private void writeMessage(Fields message) {
        for (int at = 0; at < message.type.fields.length; at++) {
            Field field = message.type.fields[at];
            List<Object> values = message.all(at);
            if (field.label != MessageType.Label.PACKED) {
                for (Object value : values) {
                    writeTag(field, WireType.of(field.kind));
                    writeValue(field.kind, value);
                }
            } else if (!values.isEmpty()) {
                writeTag(field, WireType.DELIMITED);
                writeBlock(writer -> writer.writePacked(field.kind, values));
            }
        }
        writeBytes(message.unknownFields());
    }

    private void writePacked(Kind kind, List<Object> values) {
        if (kind != Kind.FLOAT) {
            values.forEach(value -> writeValue(kind, value));
        } else if (reserve((long) values.size() * Float.BYTES)) {
            out.asFloatBuffer().put(((FloatList) values).asBuffer());
            out.position(out.position() + values.size() * Float.BYTES);
        }
    }

    private void writeValue(Kind kind, Object value) {
        switch (kind) {
            case INT32:
            case INT64:
                writeVarint(((Number) value).longValue());
                break;
            case UINT32:
                writeVarint(Integer.toUnsignedLong((Integer) value));
                break;
            case BOOL:
                writeVarint((Boolean) value ? 1 : 0);
                break;
            case FLOAT:
                if (reserve(Float.BYTES)) {
                    out.putFloat((Float) value);
                }
                break;
            case DOUBLE:
                if (reserve(Double.BYTES)) {
                    out.putDouble((Double) value);
                }
                break;
            case MESSAGE:
                writeBlock(writer -> writer.writeMessage((Fields) value));
                break;
            default:
                writeBlock(writer -> writer.writeBytes((byte[]) value));
        }
    }

    private void writeTag(Field field, int wireType) {
        writeVarint((long) field.number << WireType.BITS | wireType);
    }

    private void writeBlock(Consumer<WireWriter> contents) {
        long length = measure(contents);
        writeVarint(length);
        if (reserve(length)) {
            contents.accept(this);
        }
    }

    private void writeBytes(byte[] bytes) {
        if (reserve(bytes.length)) {
            out.put(bytes);
        }
    }

    private void writeVarint(long value) {
        long rest = value;
        do {
            int low = (int) rest & 0x7F;
            rest >>>= 7;
            if (reserve(1)) {
                out.put((byte) (rest == 0 ? low : low | 0x80));
            }
        } while (rest != 0);
    }

    /** Counts the bytes, or tells the caller to write them. */
    private boolean reserve(long length) {
        if (out == null) {
            counted += length;
        }
        return out != null;
    }
}
