package org.ferrocaffe.generator;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.stream.Stream;
import org.objectweb.asm.ClassReader;
import org.objectweb.asm.ClassVisitor;
import org.objectweb.asm.ClassWriter;
import org.objectweb.asm.MethodVisitor;
import org.objectweb.asm.Opcodes;

/**
 * Marks the methods of {@code FloatDataTransformer} that name a class of OpenCV as synthetic, in place.
 *
 * <p>A compiler needs the classes of all overloads to choose among them, so it would need OpenCV even for
 * {@code Transform(Datum, FloatBlob)}. It does not see synthetic methods, and gives a {@code Mat} to the overload for
 * any {@code Pointer}. Classes that were compiled against the presets still link to them.
 */
public final class HideOverloads extends ClassVisitor {
    private HideOverloads(ClassVisitor next) {
        super(Opcodes.ASM9, next);
    }

    /** Takes the folder of the classes. */
    public static void main(String[] args) throws IOException {
        try (Stream<Path> files = Files.walk(Paths.get(args[0]))) {
            for (Path file : files.filter(HideOverloads::isTransformer).toArray(Path[]::new)) {
                ClassWriter writer = new ClassWriter(0);
                new ClassReader(Files.readAllBytes(file)).accept(new HideOverloads(writer), 0);
                Files.write(file, writer.toByteArray());
            }
        }
    }

    private static boolean isTransformer(Path file) {
        return file.toString().endsWith("FloatDataTransformer.class");
    }

    @Override
    public MethodVisitor visitMethod(int access, String name, String descriptor, String generic, String[] thrown) {
        int hidden = descriptor.contains("/opencv_core") ? Opcodes.ACC_SYNTHETIC : 0;
        return super.visitMethod(access | hidden, name, descriptor, generic, thrown);
    }
}
