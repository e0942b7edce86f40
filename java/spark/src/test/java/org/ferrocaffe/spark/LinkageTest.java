package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.lang.reflect.Method;
import java.net.URISyntaxException;
import java.nio.file.FileSystem;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.stream.Stream;
import org.apache.xbean.asm9.ClassReader;
import org.apache.xbean.asm9.Type;
import org.junit.jupiter.api.Test;

/** The JAR is compiled against one Spark. Each method that it names must exist in this one, tested or not. */
class LinkageTest {
    private static final int METHOD = 10;
    private static final int INTERFACE_METHOD = 11;

    private final List<String> missing = new ArrayList<>();
    private int checked;

    @Test
    void everyMethodThatTheJarCallsExists() throws IOException, URISyntaxException, ClassNotFoundException {
        Path code = Paths.get(CaffeModel.class.getProtectionDomain().getCodeSource().getLocation().toURI());
        try (FileSystem jar = Files.isDirectory(code) ? null : FileSystems.newFileSystem(code, (ClassLoader) null);
            Stream<Path> files = Files.walk(jar == null ? code : jar.getPath("/"))) {
            for (Path file : files.filter(path -> path.toString().endsWith(".class")).toArray(Path[]::new)) {
                check(new ClassReader(Files.readAllBytes(file)));
            }
        }
        assertEquals(Collections.emptyList(), missing);
        assertTrue(checked > 100);
    }

    private void check(ClassReader file) throws ClassNotFoundException {
        char[] buffer = new char[file.getMaxStringLength()];
        for (int item = 1; item < file.getItemCount(); item++) {
            int at = file.getItem(item);
            int tag = at == 0 ? 0 : file.readByte(at - 1);
            String owner = tag == METHOD || tag == INTERFACE_METHOD ? file.readClass(at, buffer).replace('/', '.') : "";
            if (owner.matches("(org.apache|com|scala)\\..*")) {
                int signature = file.getItem(file.readUnsignedShort(at + 2));
                String name = file.readUTF8(signature, buffer) + file.readUTF8(signature + 2, buffer);
                Class<?> type = Class.forName(owner, false, getClass().getClassLoader());
                if (type.isInterface() != (tag == INTERFACE_METHOD) || signatures(type).noneMatch(name::equals)) {
                    missing.add(owner + "." + name);
                }
                checked++;
            }
        }
    }

    private static Stream<String> signatures(Class<?> type) {
        Stream<Method> methods = Stream.of(type.getMethods(), type.getDeclaredMethods()).flatMap(Arrays::stream);
        return Stream.concat(methods.map(method -> method.getName() + Type.getMethodDescriptor(method)),
            Arrays.stream(type.getDeclaredConstructors()).map(made -> "<init>" + Type.getConstructorDescriptor(made)));
    }
}
