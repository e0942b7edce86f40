package org.ferrocaffe.generator;

import java.util.Collections;
import java.util.Locale;

/** Writes the table from which messages learn their wire format at run time. */
final class SchemaTable {
    private SchemaTable() {}

    static Source source(Schema schema) {
        StringBuilder text = new StringBuilder("final class SchemaTable {\n    static final MessageType[] TYPES = {\n");
        for (Schema.Message message : schema.messages) {
            text.append("        new MessageType(\"").append(message.name).append('"');
            for (Schema.Field field : message.fields) {
                boolean nested = schema.isMessage(field.type);
                String kind = nested ? "message" : schema.enumOf(message, field) != null ? "int32" : field.type;
                String label = "true".equals(field.options.get("packed")) ? "packed" : field.label;
                text.append(String.format(Locale.ROOT,
                    ",%n            new MessageType.Field(\"%s\", %d, MessageType.Label.%s, MessageType.Kind.%s, %s)",
                    field.name, field.number, label.toUpperCase(Locale.ROOT), kind.toUpperCase(Locale.ROOT),
                    nested ? '"' + field.type + '"' : "null"));
            }
            text.append("),\n");
        }
        text.append("    };\n\n    private SchemaTable() {}\n}\n");
        return new Source("SchemaTable", Collections.emptySet(), text.toString());
    }
}
