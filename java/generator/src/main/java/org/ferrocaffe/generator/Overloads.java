package org.ferrocaffe.generator;

import java.util.ArrayList;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Adds the presets' conventional overloads to public members: {@code BytePointer} for {@code String}, and
 * {@code IntPointer} and {@code IntBuffer} for {@code int[]}. Those for {@code float[]} differ in meaning from member
 * to member, and are written out.
 */
final class Overloads {
    /** Groups: what precedes the name, the name, the parameters. The signature must be on one line. */
    private static final Pattern MEMBER = Pattern.compile("(?m)^    public ([^(=\n]*?)(\\w+)\\(([^)\n]+)\\) \\{");

    private static final String[][] SUBSTITUTES = {
        {"String", "org.bytedeco.javacpp.BytePointer", "string"},
        {"int[]", "org.bytedeco.javacpp.IntPointer", "ints"},
        {"int[]", "java.nio.IntBuffer", "ints"},
    };

    private Overloads() {}

    static Source addTo(Source source) {
        StringBuilder added = new StringBuilder();
        for (Matcher member = MEMBER.matcher(source.text); member.find(); ) {
            for (String[] substitute : SUBSTITUTES) {
                added.append(overload(source, member, substitute[0], substitute[1], substitute[2]));
            }
        }
        return source.withMembers(added.toString());
    }

    private static String overload(Source source, Matcher member, String from, String to, String conversion) {
        String prefix = member.group(1);
        String name = member.group(2);
        List<String> parameters = new ArrayList<>();
        List<String> arguments = new ArrayList<>();
        for (String parameter : member.group(3).split(", ")) {
            String variable = parameter.substring(parameter.lastIndexOf(' ') + 1);
            boolean replaced = parameter.equals(from + " " + variable);
            parameters.add(replaced ? to + " " + variable : parameter);
            arguments.add(
                replaced ? "org.ferrocaffe.javacpp.internal.Pointers." + conversion + "(" + variable + ")" : variable);
        }
        String signature = name + "(" + String.join(", ", parameters) + ")";
        String simpleSignature = signature.replace(to, to.substring(to.lastIndexOf('.') + 1));
        // This also leaves out a member that has no such parameter.
        if (source.text.contains(" " + simpleSignature)) {
            return "";
        }
        String call = prefix.isEmpty() ? "this" : prefix.endsWith("void ") ? name : "return " + name;
        return "\n    public " + prefix + signature + " {\n        " + call + "(" + String.join(", ", arguments)
            + ");\n    }\n";
    }
}
