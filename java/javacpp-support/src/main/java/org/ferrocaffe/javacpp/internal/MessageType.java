package org.ferrocaffe.javacpp.internal;

import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;

/** What the wire format needs to know of a message. The generated {@code SchemaTable} lists them all. */
final class MessageType {
    /** A packed field is a repeated one that is written as one block. */
    enum Label {
        OPTIONAL, REQUIRED, REPEATED, PACKED
    }

    enum Kind {
        INT32, UINT32, INT64, BOOL, FLOAT, DOUBLE, STRING, BYTES, MESSAGE
    }

    static final class Field {
        final String name;
        final int number;
        final Label label;
        final Kind kind;
        final String messageName;

        Field(String name, int number, Label label, Kind kind, String messageName) {
            this.name = name;
            this.number = number;
            this.label = label;
            this.kind = kind;
            this.messageName = messageName;
        }

        boolean isRepeated() {
            return label == Label.REPEATED || label == Label.PACKED;
        }
    }

    private static final class Index {
        static final Map<String, MessageType> BY_NAME = new HashMap<>();

        static {
            for (MessageType type : SchemaTable.TYPES) {
                BY_NAME.put(type.name, type);
            }
        }
    }

    final String name;
    /** In the order of their numbers. */
    final Field[] fields;
    private final int[] numbers;

    MessageType(String name, Field... fields) {
        this.name = name;
        this.fields = fields;
        this.numbers = Arrays.stream(fields).mapToInt(field -> field.number).toArray();
    }

    static MessageType named(String name) {
        return Index.BY_NAME.get(name);
    }

    /** The position of a field, or a negative number. */
    int positionOf(int number) {
        return Arrays.binarySearch(numbers, number);
    }
}
