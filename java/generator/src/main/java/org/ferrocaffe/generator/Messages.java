package org.ferrocaffe.generator;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.stream.Collectors;

/** Writes the C++-style class of a message. Its accessors pass a field's position to the run-time {@code Fields}. */
final class Messages {
    private static final String[] COMMON = {
        "public $Type() { super(Fields.create(\"$Type\").proxy()); }",
        "public $Type(Pointer p) { super(Fields.checkCast(p, \"$Type\")); }",
        "public $Type($Type from) { super(Fields.of(from).copy().proxy()); }",
        "@SuppressWarnings(\"this-escape\")",
        "public $Type(long size) { this(); becomeArray(size, () -> Fields.create(\"$Type\")); }",
        "@Override @SuppressWarnings(\"unchecked\") public $Type position(long index) { seek(index); return this; }",
        "@Override @SuppressWarnings(\"unchecked\") public $Type getPointer(long i) {",
        "    $Type moved = new $Type((Pointer) this);",
        "    moved.moveOrigin(i);",
        "    return moved;",
        "}",
        "@Override public $Type New() { return new $Type(); }",
        "public static $Type default_instance() { return new $Type(); }",
        "public $Type put($Type from) { CopyFrom(from); return this; }",
        "public void CopyFrom($Type from) { Fields.of(this).copyFrom(Fields.of(from)); }",
        "public void MergeFrom($Type from) { Fields.of(this).mergeFrom(Fields.of(from)); }",
        "public void Swap($Type other) { Fields.of(this).swap(Fields.of(other)); }",
    };
    private static final String[] SINGULAR = {
        "public boolean has_$name() { return $fields.has($at); }",
        "public void clear_$name() { $fields.clear($at); }",
    };
    private static final String[] REPEATED = {
        "public int $name_size() { return $fields.size($at); }",
        "public void clear_$name() { $fields.clear($at); }",
    };
    private static final String[] SCALAR = {
        "public $Type $name() { return ($Type) $fields.get($at, $default); }",
        "public void set_$name($Type value) { $fields.set($at, $value); }",
    };
    private static final String[] SCALARS = {
        "public $Type $name(int index) { return ($Type) $fields.element($at, index); }",
        "public void set_$name(int index, $Type value) { $fields.setElement($at, index, $value); }",
        "public void add_$name($Type value) { $fields.add($at, $value); }",
    };
    private static final String[] STRING = {
        "public BytePointer $name() { return ByteView.of((byte[]) $fields.get($at, Pointers.bytes($default))); }",
        "public BytePointer mutable_$name() { set_$name($name()); return $name(); }",
        "public void set_$name(String value) { $fields.set($at, Pointers.bytes($text)); }",
        "public void set_$name(BytePointer value) { $fields.set($at, Pointers.bytes(value)); }",
        "public void set_$name($Memory value, long size) { $fields.set($at, Pointers.bytes(value, size)); }",
        "public BytePointer release_$name() {",
        "    BytePointer released = has_$name() ? $name() : null;",
        "    clear_$name();",
        "    return released;",
        "}",
        "public void set_allocated_$name(BytePointer value) {",
        "    $fields.set($at, value == null ? null : Pointers.bytes(value));",
        "}",
    };
    private static final String[] STRINGS = {
        "public BytePointer $name(int index) { return ByteView.of((byte[]) $fields.element($at, index)); }",
        "public BytePointer mutable_$name(int index) { return $name(index); }",
        "public void set_$name(int index, String value) { $fields.setElement($at, index, Pointers.bytes($text)); }",
        "public void set_$name(int index, BytePointer value) {",
        "    $fields.setElement($at, index, Pointers.bytes(value));",
        "}",
        "public void set_$name(int index, $Memory value, long size) {",
        "    $fields.setElement($at, index, Pointers.bytes(value, size));",
        "}",
        "public BytePointer add_$name() { add_$name(\"\"); return $name($name_size() - 1); }",
        "public void add_$name(String value) { $fields.add($at, Pointers.bytes($text)); }",
        "public void add_$name(BytePointer value) { $fields.add($at, Pointers.bytes(value)); }",
        "public void add_$name($Memory value, long size) { $fields.add($at, Pointers.bytes(value, size)); }",
    };
    /** A field of text takes a part of a {@code String} too. */
    private static final String[] TEXT = {
        "public void set_$name(String value, long size) { $fields.set($at, Pointers.bytes(value, size)); }",
    };
    private static final String[] TEXTS = {
        "public void set_$name(int index, String value, long size) {",
        "    $fields.setElement($at, index, Pointers.bytes(value, size));",
        "}",
        "public void add_$name(String value, long size) { $fields.add($at, Pointers.bytes(value, size)); }",
    };
    private static final String[] MESSAGE = {
        "public $Type $name() { return new $Type($fields.child($at).proxy()); }",
        "public $Type mutable_$name() { return new $Type($fields.mutableChild($at).proxy()); }",
        "public $Type release_$name() {",
        "    $Type released = has_$name() ? $name() : null;",
        "    clear_$name();",
        "    return released;",
        "}",
        "public void set_allocated_$name($Type value) { $fields.set($at, value == null ? null : Fields.of(value)); }",
    };
    private static final String[] MESSAGES = {
        "public $Type $name(int index) { return new $Type(((Fields) $fields.element($at, index)).proxy()); }",
        "public $Type mutable_$name(int index) { return $name(index); }",
        "public $Type add_$name() { return new $Type($fields.addChild($at).proxy()); }",
    };

    private Messages() {}

    static Source source(Schema schema, Schema.Message message) {
        StringBuilder text = new StringBuilder("/** The message {@code caffe." + message.name + "}. */\n");
        text.append("public class " + message.name + " extends Message {\n");
        text.append(lines(COMMON).replace("$Type", message.name)).append(Enums.membersOf(schema, message));
        for (Schema.Field field : message.fields) {
            String accessors = lines(field.isRepeated() ? REPEATED : SINGULAR) + accessors(schema, message, field);
            text.append('\n').append(Enums.constant("k" + camelCase(field.name) + "FieldNumber", field.number));
            text.append(accessors
                .replace("$name", field.name.toLowerCase(Locale.ROOT))
                .replace("$fields", "Fields.of(this)")
                .replace("$at", Integer.toString(message.fields.indexOf(field))));
        }
        List<String> imports = new ArrayList<>(Enums.IMPORTS);
        Collections.addAll(imports, "org.bytedeco.javacpp.Pointer", "org.ferrocaffe.javacpp.internal.Fields");
        return new Source(message.name, imports, text + "}\n");
    }

    /** As protobuf has it: a letter after a digit is a capital too. */
    private static String camelCase(String name) {
        return Arrays.stream(name.split("_+|(?<=\\d)(?=[a-z])")).filter(word -> !word.isEmpty())
            .map(word -> Character.toUpperCase(word.charAt(0)) + word.substring(1)).collect(Collectors.joining());
    }

    private static String accessors(Schema schema, Schema.Message message, Schema.Field field) {
        String declared = field.options.get("default");
        if (schema.isMessage(field.type)) {
            return lines(field.isRepeated() ? MESSAGES : MESSAGE).replace("$Type", field.type);
        }
        if ("string".equals(field.type) || "bytes".equals(field.type)) {
            boolean isText = "string".equals(field.type);
            String ofText = isText ? lines(field.isRepeated() ? TEXTS : TEXT) : "";
            return (lines(field.isRepeated() ? STRINGS : STRING) + ofText)
                .replace("$text", isText ? "Pointers.text(value)" : "value")
                .replace("$Memory", isText ? "BytePointer" : "Pointer")
                .replace("$default", declared == null ? "\"\"" : declared);
        }
        String template = lines(field.isRepeated() ? SCALARS : SCALAR);
        Map<String, Integer> values = schema.enumOf(message, field);
        if (values != null) {
            int fallback = declared == null ? values.values().iterator().next() : values.get(declared);
            String numbers = values.values().stream().map(String::valueOf).collect(Collectors.joining(", "));
            String checked = "Fields.checkEnum(value, \"" + field.type + "\", " + numbers + ")";
            return scalar(template, "int", Integer.toString(fallback), checked);
        }
        String number = declared == null ? "0" : declared;
        switch (field.type) {
            case "int32":
            case "uint32":
                return scalar(template, "int", Integer.toString((int) Long.parseLong(number)), "value");
            case "int64":
                return scalar(template, "long", number + "L", "value");
            case "float":
                return scalar(template, "float", number + "f", "value");
            case "double":
                return scalar(template, "double", number + "d", "value");
            case "bool":
                return scalar(template, "boolean", Boolean.toString("true".equals(declared)), "value");
            default:
                throw new IllegalArgumentException("unknown type " + field.type + " in " + message.name);
        }
    }

    private static String scalar(String template, String type, String fallback, String value) {
        return template.replace("$Type", type).replace("$default", fallback).replace("$value", value);
    }

    static String lines(String[] lines) {
        return Arrays.stream(lines).map(line -> "    " + line + "\n").collect(Collectors.joining());
    }
}
