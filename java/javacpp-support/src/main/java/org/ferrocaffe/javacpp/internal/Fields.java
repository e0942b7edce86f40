package org.ferrocaffe.javacpp.internal;

import java.io.ByteArrayOutputStream;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.javacpp.internal.MessageType.Field;

/**
 * The contents of a message, on the Java heap. Fields are addressed by their position in the type.
 *
 * <p>A value is a boxed scalar, a {@code byte[]} that is never changed, or another {@code Fields}.
 */
public final class Fields {
    final MessageType type;
    /** Per field: null when unset, else the value, or a list of them. */
    private Object[] values;
    /** Fields that the schema lacks, as they came. */
    private ByteArrayOutputStream unknown;

    private Fields(MessageType type) {
        this.type = type;
        clear();
    }

    public static Fields create(String typeName) {
        return new Fields(MessageType.named(typeName));
    }

    public static Fields parse(String typeName, byte[] wire) {
        Fields fields = create(typeName);
        WireReader.merge(wire, fields);
        return fields;
    }

    public static Fields of(Pointer message) {
        return Proxy.targetOf(message, Fields.class);
    }

    public static Pointer checkCast(Pointer message, String typeName) {
        if (message != null && !of(message).type.name.equals(typeName)) {
            throw new ClassCastException("a " + of(message).type.name + " is not a " + typeName);
        }
        return message;
    }

    public static int checkEnum(int value, String typeName, int... allowed) {
        for (int number : allowed) {
            if (number == value) {
                return value;
            }
        }
        throw new IllegalArgumentException(value + " is not a value of the enum " + typeName);
    }

    public Pointer proxy() {
        return Proxy.proxyTo(this);
    }

    public String typeName() {
        return type.name;
    }

    int positionOf(String fieldName) {
        return IntStream.range(0, values.length).filter(at -> type.fields[at].name.equals(fieldName)).findFirst()
            .getAsInt();
    }

    public boolean has(int at) {
        return values[at] != null;
    }

    public Object get(int at, Object fallback) {
        return has(at) ? values[at] : fallback;
    }

    public void set(int at, Object value) {
        values[at] = value;
    }

    public void clear(int at) {
        values[at] = null;
    }

    /** An unset child reads as an empty message, and stays unset. */
    public Fields child(int at) {
        return has(at) ? (Fields) values[at] : create(type.fields[at].messageName);
    }

    public Fields mutableChild(int at) {
        Fields child = child(at);
        values[at] = child;
        return child;
    }

    public int size(int at) {
        return all(at).size();
    }

    public Object element(int at, int index) {
        return all(at).get(index);
    }

    public void setElement(int at, int index, Object value) {
        list(at).set(index, value);
    }

    public void add(int at, Object value) {
        list(at).add(value);
    }

    public Fields addChild(int at) {
        Fields child = create(type.fields[at].messageName);
        add(at, child);
        return child;
    }

    /** The values of any field, to read. */
    List<Object> all(int at) {
        if (!has(at)) {
            return Collections.emptyList();
        }
        return type.fields[at].isRepeated() ? list(at) : Collections.singletonList(values[at]);
    }

    @SuppressWarnings("unchecked")
    List<Object> list(int at) {
        if (!has(at)) {
            values[at] = type.fields[at].kind == MessageType.Kind.FLOAT ? new FloatList() : new ArrayList<>();
        }
        return (List<Object>) values[at];
    }

    byte[] unknownFields() {
        return unknown == null ? new byte[0] : unknown.toByteArray();
    }

    void addUnknownField(byte[] wire, int start, int length) {
        if (unknown == null) {
            unknown = new ByteArrayOutputStream();
        }
        unknown.write(wire, start, length);
    }

    public void clear() {
        values = new Object[type.fields.length];
        unknown = null;
    }

    public void swap(Fields other) {
        checkSameType(other);
        Object[] otherValues = other.values;
        ByteArrayOutputStream otherUnknown = other.unknown;
        other.values = values;
        other.unknown = unknown;
        values = otherValues;
        unknown = otherUnknown;
    }

    public Fields copy() {
        return parse(type.name, toBytes());
    }

    public void copyFrom(Fields other) {
        if (other != this) {
            swap(other.copy());
        }
    }

    /** Protobuf defines merging as reading one message after the other. */
    public void mergeFrom(Fields other) {
        checkSameType(other);
        WireReader.merge(other.toBytes(), this);
    }

    private void checkSameType(Fields other) {
        if (other.type != type) {
            throw new IllegalArgumentException("a " + other.type.name + " is not a " + type.name);
        }
    }

    /** Replaces the contents, or leaves them as they were if the bytes are malformed. */
    public void replace(byte[] wire) {
        swap(parse(type.name, wire));
    }

    /** Returns false if the bytes are malformed. Required fields may be missing. */
    public boolean tryReplace(byte[] wire) {
        try {
            replace(wire);
            return true;
        } catch (DefinitionException e) {
            return false;
        }
    }

    /** Returns false, and changes nothing, if the bytes are malformed. */
    public boolean tryMerge(byte[] wire) {
        try {
            mergeFrom(parse(type.name, wire));
            return true;
        } catch (DefinitionException e) {
            return false;
        }
    }

    public byte[] toBytes() {
        return WireWriter.encode(this);
    }

    public int byteSize() {
        return WireWriter.checkedSize(this);
    }

    /** The paths of the required fields that are unset, such as {@code layer[0].clip_param.min}. */
    public List<String> missingFields() {
        List<String> missing = new ArrayList<>();
        for (int at = 0; at < values.length; at++) {
            Field field = type.fields[at];
            if (field.label == MessageType.Label.REQUIRED && !has(at)) {
                missing.add(field.name);
            }
            for (int index = 0; field.messageName != null && index < size(at); index++) {
                for (String path : ((Fields) element(at, index)).missingFields()) {
                    missing.add(field.name + (field.isRepeated() ? "[" + index + "]." : ".") + path);
                }
            }
        }
        return missing;
    }

    public void discardUnknownFields() {
        unknown = null;
        for (int at = 0; at < values.length; at++) {
            if (type.fields[at].messageName != null) {
                all(at).forEach(child -> ((Fields) child).discardUnknownFields());
            }
        }
    }
}
