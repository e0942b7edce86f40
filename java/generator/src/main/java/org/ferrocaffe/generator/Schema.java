package org.ferrocaffe.generator;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.Deque;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * The part of proto2 that caffe.proto uses: top-level messages, and enums at the top or in a message. An {@code extend}
 * of forks.proto adds to an earlier message or enum.
 */
final class Schema {
    private static final Pattern TOKEN = Pattern.compile("//.*|(\"(?:[^\"\\\\]|\\\\.)*\"|[-+\\w.]+|\\S)");

    final List<Message> messages = new ArrayList<>();
    /** Values by name, for each enum by its dotted name. */
    final Map<String, Map<String, Integer>> enums = new LinkedHashMap<>();

    private final Deque<String> tokens = new ArrayDeque<>();

    static final class Message {
        String name;
        /** In the order of their numbers. */
        final List<Field> fields = new ArrayList<>();
    }

    static final class Field {
        String label;
        String type;
        String name;
        int number;
        final Map<String, String> options = new LinkedHashMap<>();

        boolean isRepeated() {
            return "repeated".equals(label);
        }
    }

    static Schema parse(String text) {
        Schema schema = new Schema();
        for (Matcher token = TOKEN.matcher(text); token.find(); ) {
            if (token.group(1) != null) {
                schema.tokens.add(token.group(1));
            }
        }
        while (!schema.tokens.isEmpty()) {
            if (schema.accept("message")) {
                schema.parseMessage();
            } else if (schema.accept("extend")) {
                schema.parseExtension();
            } else if (schema.accept("enum")) {
                schema.parseEnum("");
            } else {
                schema.skipStatement();
            }
        }
        return schema;
    }

    /** The values of a field's enum, or null if it is no enum. */
    Map<String, Integer> enumOf(Message message, Field field) {
        return enums.getOrDefault(message.name + "." + field.type, enums.get(field.type));
    }

    boolean isMessage(String type) {
        return messages.stream().anyMatch(message -> message.name.equals(type));
    }

    private void parseMessage() {
        Message message = new Message();
        message.name = tokens.remove();
        parseMembers(message);
        messages.add(message);
    }

    private void parseExtension() {
        String name = tokens.remove();
        if (enums.containsKey(name)) {
            parseValues(enums.get(name));
        } else {
            parseMembers(messages.stream().filter(message -> message.name.equals(name)).findFirst()
                .orElseThrow(() -> new IllegalArgumentException("caffe.proto has no " + name)));
        }
    }

    private void parseMembers(Message message) {
        expect("{");
        while (!accept("}")) {
            if (accept("enum")) {
                parseEnum(message.name + ".");
            } else if (tokens.element().matches("optional|required|repeated")) {
                message.fields.add(parseField());
            } else {
                expect("reserved");
                skipStatement();
            }
        }
        message.fields.sort(Comparator.comparingInt(field -> field.number));
    }

    private Field parseField() {
        Field field = new Field();
        field.label = tokens.remove();
        field.type = tokens.remove();
        field.name = tokens.remove();
        expect("=");
        field.number = Integer.parseInt(tokens.remove());
        while (accept("[") || accept(",")) {
            String option = tokens.remove();
            expect("=");
            field.options.put(option, tokens.remove());
        }
        skipStatement();
        return field;
    }

    private void parseEnum(String scope) {
        Map<String, Integer> values = new LinkedHashMap<>();
        enums.put(scope + tokens.remove(), values);
        parseValues(values);
    }

    private void parseValues(Map<String, Integer> values) {
        expect("{");
        while (!accept("}")) {
            String name = tokens.remove();
            expect("=");
            values.put(name, Integer.parseInt(tokens.remove()));
            skipStatement();
        }
    }

    private void skipStatement() {
        while (!accept(";")) {
            tokens.remove();
        }
    }

    private boolean accept(String token) {
        return token.equals(tokens.peek()) && tokens.remove() != null;
    }

    private void expect(String token) {
        if (!accept(token)) {
            throw new IllegalArgumentException("caffe.proto: expected '" + token + "' but found " + tokens.peek());
        }
    }
}
