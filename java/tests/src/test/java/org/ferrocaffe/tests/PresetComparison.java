package org.ferrocaffe.tests;

import java.io.File;
import java.io.IOException;
import java.lang.annotation.Annotation;
import java.lang.reflect.AnnotatedElement;
import java.lang.reflect.Constructor;
import java.lang.reflect.Executable;
import java.lang.reflect.Field;
import java.lang.reflect.Member;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.net.URL;
import java.net.URLClassLoader;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import java.util.zip.ZipEntry;
import java.util.zip.ZipFile;

/** Our classes beside those of a real preset, by reflection. No class is initialised, so no library is loaded. */
final class PresetComparison implements AutoCloseable {
    private static final String LEGACY = "org.bytedeco.javacpp.caffe";

    /** A class of the preset, or a public or protected member that one declares. */
    static final class Item {
        /** Such as {@code FloatNet}, {@code FloatNet.Callback}, {@code FloatNet.Init} or {@code FloatNet.new}. */
        String name;
        /** Null for a class. */
        Member member;
        Class<?> type;
        /** Null if we lack it. */
        Object ours;

        @Override
        public String toString() {
            return member instanceof Executable ? name + parameters((Executable) member) : name;
        }
    }

    final List<Item> items = new ArrayList<>();
    private final URLClassLoader real;
    private final URLClassLoader ours;

    PresetComparison(Presets presets) throws IOException, ClassNotFoundException {
        real = loaderOf(presets.real());
        ours = loaderOf(presets.ours());
        try (ZipFile jar = new ZipFile(presets.caffeJar())) {
            for (ZipEntry entry : Collections.list(jar.entries())) {
                if (entry.getName().matches("org/.*\\.class")) {
                    Class<?> type = real.loadClass(entry.getName().replace(".class", "").replace('/', '.'));
                    if (Modifier.isPublic(type.getModifiers())) {
                        compare(type);
                    }
                }
            }
        }
    }

    private static URLClassLoader loaderOf(List<String> classPath) throws IOException {
        List<URL> urls = new ArrayList<>();
        for (String entry : classPath) {
            urls.add(new File(entry).toURI().toURL());
        }
        return new URLClassLoader(urls.toArray(new URL[0]), ClassLoader.getSystemClassLoader().getParent());
    }

    /** Our class of this name, or null. */
    Class<?> ourClass(String name) {
        try {
            return ours.loadClass(name);
        } catch (ClassNotFoundException e) {
            return null;
        }
    }

    static String nameOf(Class<?> type) {
        return type.getName().replace(LEGACY + "$", "")
            .replaceFirst("^org\\.bytedeco\\.(caffe\\.global|caffe|javacpp)\\.", "").replace('$', '.');
    }

    private void compare(Class<?> type) {
        Class<?> own = ourClass(type.getName());
        add(nameOf(type), type, null, own);
        if (own != null) {
            Map<String, Member> offered = new HashMap<>();
            for (Class<?> level = own; level != null; level = level.getSuperclass()) {
                declared(level).filter(member -> member.getDeclaringClass() == own || !(member instanceof Constructor))
                    .forEach(member -> offered.putIfAbsent(key(member), member));
            }
            declared(type).forEach(
                member -> add(nameOf(type) + "." + nameOf(member), type, member, offered.get(key(member))));
        }
    }

    private void add(String name, Class<?> type, Member member, Object own) {
        Item item = new Item();
        item.name = name;
        item.type = type;
        item.member = member;
        item.ours = own;
        items.add(item);
    }

    static Stream<Member> declared(Class<?> type) {
        Stream<Method> methods = Stream.of(type.getDeclaredMethods()).filter(method -> !method.isBridge());
        return Stream.<Member>concat(methods,
                Stream.<Member>concat(Stream.of(type.getDeclaredConstructors()), Stream.of(type.getDeclaredFields())))
            .filter(member -> (member.getModifiers() & (Modifier.PUBLIC | Modifier.PROTECTED)) != 0);
    }

    private static String nameOf(Member member) {
        return member instanceof Constructor ? "new" : member.getName();
    }

    private static String parameters(Executable member) {
        return Stream.of(member.getParameterTypes()).map(Class::getSimpleName)
            .collect(Collectors.joining(", ", "(", ")"));
    }

    private static String key(Member member) {
        return nameOf(member) + (member instanceof Field ? ""
            : Stream.of(((Executable) member).getParameterTypes()).map(Class::getName).collect(Collectors.toList()));
    }

    /** The classes that a member takes or gives. */
    static Stream<Class<?>> typesOf(Member member) {
        if (member instanceof Field) {
            return Stream.of(((Field) member).getType());
        }
        Stream<Class<?>> parameters = Stream.of(((Executable) member).getParameterTypes());
        return member instanceof Method
            ? Stream.concat(Stream.of(((Method) member).getReturnType()), parameters) : parameters;
    }

    /** All that a compiled caller relies on. */
    static String signature(Member member) {
        return Modifier.toString(member.getModifiers() & (Modifier.PUBLIC | Modifier.PROTECTED | Modifier.STATIC))
            + " " + nameOf(member) + typesOf(member).map(Class::getName).collect(Collectors.toList());
    }

    /** The C++ namespace that the preset's annotation gives, or the enclosing class's. */
    static String namespace(Item item) throws ReflectiveOperationException {
        AnnotatedElement element = item.member == null ? item.type : (AnnotatedElement) item.member;
        for (; element != null; element = element instanceof Class ? ((Class<?>) element).getEnclosingClass() : null) {
            for (Annotation annotation : element.getAnnotations()) {
                if ("Namespace".equals(annotation.annotationType().getSimpleName())) {
                    return (String) annotation.annotationType().getMethod("value").invoke(annotation);
                }
            }
        }
        return "";
    }

    @Override
    public void close() throws IOException {
        real.close();
        ours.close();
    }
}
