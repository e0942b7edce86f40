package org.ferrocaffe.javacpp.internal;

import java.util.LinkedHashMap;
import java.util.Map;
import java.util.function.IntConsumer;

/** The names and numbers of one of the schema's enums. */
public final class EnumType {
    private final Map<String, Integer> numbers = new LinkedHashMap<>();

    /** Takes the values as in {@code "TRAIN=0 TEST=1"}. */
    public EnumType(String values) {
        for (String value : values.split(" ")) {
            int sign = value.indexOf('=');
            numbers.put(value.substring(0, sign), Integer.valueOf(value.substring(sign + 1)));
        }
    }

    public boolean has(int number) {
        return numbers.containsValue(number);
    }

    /** Empty for an unknown number, as in protobuf. */
    public String nameOf(int number) {
        return numbers.keySet().stream().filter(name -> numbers.get(name) == number).findFirst().orElse("");
    }

    /** Hands over the number of a name, and says whether there is one. */
    public boolean parse(String name, IntConsumer result) {
        Integer number = numbers.get(Pointers.text(name));
        if (number != null) {
            result.accept(number);
        }
        return number != null;
    }
}
