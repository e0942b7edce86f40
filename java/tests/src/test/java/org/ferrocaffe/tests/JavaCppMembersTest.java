package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.lang.reflect.Constructor;
import java.lang.reflect.Field;
import java.lang.reflect.Member;
import java.lang.reflect.Modifier;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.caffe;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Holds both layouts to javacpp-members.txt. */
class JavaCppMembersTest {
    private static final String LEGACY = "org.bytedeco.javacpp.caffe";
    private static final String VECTOR = "new(); new(long); new(E); new(E[]); long size(); void resize(long); "
        + "This put(long,E); This put(E); This put(E[]); boolean empty(); void clear(); This push_back(E); "
        + "E pop_back(); E[] get()";

    private static List<String> listing() throws IOException {
        InputStream stream = JavaCppMembersTest.class.getResourceAsStream("javacpp-members.txt");
        try (BufferedReader reader = new BufferedReader(new InputStreamReader(stream, StandardCharsets.UTF_8))) {
            return reader.lines().filter(line -> !line.startsWith("#")).collect(Collectors.toList());
        }
    }

    private static Class<?> load(String name, boolean legacy) throws ClassNotFoundException {
        if ("caffe".equals(name)) {
            return Class.forName(legacy ? LEGACY : "org.bytedeco.caffe.global.caffe");
        }
        return "Pointer".equals(name)
            ? Pointer.class : Class.forName((legacy ? LEGACY + "$" : "org.bytedeco.caffe.") + name);
    }

    private static String nameOf(Class<?> type) {
        return type.getTypeName().replace(LEGACY + "$", "").replaceAll(".*\\.", "");
    }

    private static String describe(Member member, String head, Class<?>... parameters) {
        int modifiers = member.getModifiers();
        String access = Modifier.isPublic(modifiers) ? "" : Modifier.isProtected(modifiers) ? "protected " : "hidden ";
        String list = Stream.of(parameters).map(JavaCppMembersTest::nameOf).collect(Collectors.joining(",", "(", ")"));
        return access + (Modifier.isStatic(modifiers) ? "static " : "") + head + (member instanceof Field ? "" : list);
    }

    private static Set<String> membersOf(Class<?> type) {
        Set<String> members = new TreeSet<>();
        for (Constructor<?> constructor : type.getConstructors()) {
            members.add(describe(constructor, "new", constructor.getParameterTypes()));
        }
        Stream.concat(Stream.of(type.getMethods()), Stream.of(type.getDeclaredMethods())).forEach(method -> members.add(
            describe(method, nameOf(method.getReturnType()) + " " + method.getName(), method.getParameterTypes())));
        for (Field field : type.getFields()) {
            members.add(describe(field, nameOf(field.getType()) + " " + field.getName()));
        }
        return members;
    }

    private static Set<String> withOverloads(String member) {
        return new TreeSet<>(Arrays.asList(member, member.replaceAll("\\bString\\b", "BytePointer"),
            member.replace("float[]", "FloatPointer").replace("int[]", "IntPointer"),
            member.replace("float[]", "FloatBuffer").replace("int[]", "IntBuffer")));
    }

    private static List<String> missing(Class<?> type, String line) throws NoSuchMethodException {
        String members = !"vector".equals(line)
            ? line : VECTOR.replaceAll("\\bE\\b", nameOf(type.getMethod("get", long.class).getReturnType()));
        Set<String> present = membersOf(type);
        return Stream.of(members.replace("This", nameOf(type)).split("; "))
            .flatMap(member -> withOverloads(member).stream())
            .filter(member -> !present.contains(member))
            .map(member -> nameOf(type) + ": " + member)
            .collect(Collectors.toList());
    }

    @ParameterizedTest
    @ValueSource(booleans = {true, false})
    void everyListedMemberExists(boolean legacy) throws Exception {
        List<String> missing = new ArrayList<>();
        String[] heading = {};
        for (String line : listing()) {
            boolean isHeading = !line.startsWith(" ");
            heading = isHeading ? line.split(" extends ") : heading;
            for (String name : heading[0].split(",")) {
                Class<?> type = load(name, legacy);
                if (!isHeading) {
                    missing.addAll(missing(type, line.trim()));
                } else if (!"caffe".equals(name)) {
                    missing.addAll(missing(type, "new(Pointer)"));
                    assertFalse(Modifier.isFinal(type.getModifiers()), name);
                    assertTrue(load(heading.length > 1 ? heading[1] : "Pointer", legacy).isAssignableFrom(type), line);
                }
            }
        }
        assertEquals(Collections.emptyList(), missing);
    }

    @Test
    void theLayoutsAreAlikeAndAddNoClassThatCouldClashWithAProgramsOwn() throws Exception {
        Set<String> listed = listing().stream().filter(line -> !line.startsWith(" "))
            .flatMap(line -> Stream.of(line.split("[, ]"))).collect(Collectors.toSet());
        for (Class<?> type : caffe.class.getClasses()) {
            assertTrue(listed.contains(nameOf(type)) || caffe.Message.class.isAssignableFrom(type), nameOf(type));
            Set<String> legacy = membersOf(type);
            Set<String> modern = membersOf(load(nameOf(type), false));
            Arrays.asList(legacy, modern).forEach(members -> members.removeIf(member -> member.startsWith("hidden")));
            assertEquals(legacy, modern);
        }
    }
}
