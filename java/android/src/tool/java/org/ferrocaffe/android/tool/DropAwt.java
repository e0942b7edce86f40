package org.ferrocaffe.android.tool;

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
 * Copies classes without the methods that take or return a type of {@code java.awt}. Android lacks that package, and
 * against such an overload a compiler could not even choose another.
 */
public final class DropAwt extends ClassVisitor {
    private DropAwt(ClassVisitor next) {
        super(Opcodes.ASM9, next);
    }

    /** Takes the folder of the classes, and that of the copies. */
    public static void main(String[] args) throws IOException {
        Path source = Paths.get(args[0]);
        try (Stream<Path> files = Files.walk(source)) {
            for (Path file : files.filter(Files::isRegularFile).toArray(Path[]::new)) {
                // A writer that is not given the reader makes its constants anew.
                ClassWriter writer = new ClassWriter(0);
                new ClassReader(Files.readAllBytes(file)).accept(new DropAwt(writer), 0);
                Path copy = Paths.get(args[1]).resolve(source.relativize(file));
                Files.createDirectories(copy.getParent());
                Files.write(copy, writer.toByteArray());
            }
        }
    }

    @Override
    public MethodVisitor visitMethod(int access, String name, String descriptor, String generic, String[] thrown) {
        boolean namesAwt = (descriptor + generic).contains("Ljava/awt/");
        return namesAwt ? null : super.visitMethod(access, name, descriptor, generic, thrown);
    }
}
