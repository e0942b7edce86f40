package org.ferrocaffe.generator;

import java.util.ArrayList;
import java.util.List;

/** Makes one class from a template for each row of a table whose header names the placeholders. */
final class Templates {
    private Templates() {}

    static List<Source> expand(String template, String table) {
        String[] rows = table.split("\n");
        String[] placeholders = rows[0].split("\t");
        List<Source> classes = new ArrayList<>();
        for (int row = 1; row < rows.length; row++) {
            String[] values = rows[row].split("\t", -1);
            String text = template;
            for (int column = 0; column < placeholders.length; column++) {
                text = text.replace("${" + placeholders[column] + "}", values[column]);
            }
            classes.add(Source.parse(selectLines(text, values[1])));
        }
        return classes;
    }

    /** A line that starts with {@code [Element]} is kept only in vectors of that element. */
    private static String selectLines(String text, String element) {
        return text.replace("\n[" + element + "]", "\n").replaceAll("(?m)^\\[\\w+].*\n", "");
    }
}
