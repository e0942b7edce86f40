package org.ferrocaffe.generator;

import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;

/** Writes the constants and helpers of the enums, which protobuf has both as globals and in their messages. */
final class Enums {
    static final List<String> IMPORTS = Arrays.asList(
        "java.nio.IntBuffer",
        "org.bytedeco.javacpp.BytePointer",
        "org.bytedeco.javacpp.IntPointer",
        "org.ferrocaffe.javacpp.internal.ByteView",
        "org.ferrocaffe.javacpp.internal.EnumType",
        "org.ferrocaffe.javacpp.internal.Pointers");

    private static final String[] HELPERS = {
        "public static boolean $Enum_IsValid(int value) { return $type.has(value); }",
        "public static BytePointer $Enum_Name(int value) { return ByteView.of($type.nameOf(value)); }",
    };
    private static final String[] PARSERS = {
        "public static boolean $Enum_Parse(String name, $Ints value) {",
        "    return $type.parse(name, number -> Pointers.store(value, number));",
        "}",
        "public static boolean $Enum_Parse(BytePointer name, $Ints value) {",
        "    return $Enum_Parse(Pointers.string(name), value);",
        "}",
    };

    private Enums() {}

    /** A class whose members belong in {@code caffe}. */
    static Source global(Schema schema) {
        StringBuilder text = new StringBuilder("class Enums {\n");
        schema.enums.forEach((dotted, values) -> {
            String name = dotted.replace('.', '_');
            String prefix = dotted.contains(".") ? name + "_" : "";
            values.forEach((value, number) -> text.append(field(prefix + value, number)));
            text.append(bounds(prefix + simpleName(dotted), values)).append(helpers(name, values));
        });
        return new Source("Enums", IMPORTS, text + "}\n");
    }

    static String membersOf(Schema schema, Schema.Message message) {
        StringBuilder text = new StringBuilder();
        schema.enums.forEach((dotted, values) -> {
            if (dotted.startsWith(message.name + ".")) {
                values.forEach((value, number) -> text.append(constant(value, number)));
                text.append(bounds(simpleName(dotted), values)).append(helpers(simpleName(dotted), values));
            }
        });
        return text.toString();
    }

    /** The presets have a C++ constant both as a field and as a method. */
    static String constant(String name, int value) {
        return field(name, value) + "    public static int " + name + "() { return " + value + "; }\n";
    }

    private static String field(String name, int value) {
        return "    public static final int " + name + " = " + value + ";\n";
    }

    private static String simpleName(String dotted) {
        return dotted.substring(dotted.indexOf('.') + 1);
    }

    private static String bounds(String name, Map<String, Integer> values) {
        int max = Collections.max(values.values());
        return constant(name + "_MIN", Collections.min(values.values())) + constant(name + "_MAX", max)
            + constant(name + "_ARRAYSIZE", max + 1);
    }

    private static String helpers(String name, Map<String, Integer> values) {
        StringBuilder text = new StringBuilder(Messages.lines(HELPERS));
        for (String ints : new String[] {"int[]", "IntPointer", "IntBuffer"}) {
            text.append(Messages.lines(PARSERS).replace("$Ints", ints));
        }
        String pairs = values.keySet().stream().map(value -> value + "=" + values.get(value))
            .collect(Collectors.joining(" "));
        return text.toString().replace("$Enum", name).replace("$type", "new EnumType(\"" + pairs + "\")");
    }
}
