package org.ferrocaffe.generator;

import java.util.Collection;
import java.util.Set;
import java.util.TreeSet;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** One top-level class, apart from its package. */
final class Source {
    private static final Pattern IMPORT = Pattern.compile("(?m)^import (.+);\n");
    private static final Pattern NAME = Pattern.compile("(?m)^(?:\\w+ )+class (\\w+)");

    final String name;
    final Set<String> imports;
    final String text;

    Source(String name, Collection<String> imports, String text) {
        this.name = name;
        this.imports = new TreeSet<>(imports);
        this.text = text;
    }

    static Source parse(String file) {
        Set<String> imports = new TreeSet<>();
        for (Matcher line = IMPORT.matcher(file); line.find(); ) {
            imports.add(line.group(1));
        }
        String text = IMPORT.matcher(file).replaceAll("").replaceFirst("(?m)^package .+;\n", "").trim() + "\n";
        Matcher name = NAME.matcher(text);
        if (!name.find()) {
            throw new IllegalArgumentException("no class in:\n" + file);
        }
        return new Source(name.group(1), imports, text);
    }

    /** Adds members at the end of the class. */
    Source withMembers(String members) {
        return new Source(name, imports, text.substring(0, text.lastIndexOf('}')) + members + "}\n");
    }

    /** Adds the members of another class, with its imports. */
    Source withMembersOf(Source other) {
        Set<String> both = new TreeSet<>(imports);
        both.addAll(other.imports);
        String members = other.text.substring(other.text.indexOf("{\n") + 1, other.text.lastIndexOf('}'));
        return new Source(name, both, text).withMembers(members);
    }
}
