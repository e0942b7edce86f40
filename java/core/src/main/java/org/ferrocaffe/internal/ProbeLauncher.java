package org.ferrocaffe.internal;

import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.zip.ZipEntry;
import java.util.zip.ZipOutputStream;
import org.ferrocaffe.NativeLibraryException;

/**
 * The files and the command of a {@link Probe}. They are copied out of the class loader, since a nested JAR or a web
 * archive cannot be named on a class path.
 */
public final class ProbeLauncher implements AutoCloseable {
    private final List<Path> temporary = new ArrayList<>();
    private final List<String> command = new ArrayList<>();

    /** The library must be loaded. */
    public ProbeLauncher() {
        command.add(Paths.get(System.getProperty("java.home"), "bin", "java").toString());
        // A small JVM, which leaves no files behind when a driver brings it down.
        command.addAll(Arrays.asList("-XX:+IgnoreUnrecognizedVMOptions", "-XX:+UseSerialGC", "-Xmx32m",
            "-XX:-UsePerfData", "-XX:+SuppressFatalErrorMessage", "--enable-native-access=ALL-UNNAMED",
            "-Djava.library.path=" + System.getProperty("java.library.path", "")));
        try {
            command.addAll(Arrays.asList("-cp", writeJar().toString(), Probe.class.getName(), libraryFile()));
        } catch (IOException e) {
            close();
            throw new NativeLibraryException("cannot write the files of a second JVM: " + e);
        }
    }

    private Path newFile(String suffix) throws IOException {
        Path file = LibraryLoader.newPrivateFile(suffix);
        temporary.add(file);
        return file;
    }

    private Path writeJar() throws IOException {
        Path jar = newFile(".jar");
        String name = Probe.class.getName().replace('.', '/') + ".class";
        try (InputStream in = LibraryLoader.open("/" + name);
            ZipOutputStream out = new ZipOutputStream(Files.newOutputStream(jar))) {
            out.putNextEntry(new ZipEntry(name));
            Streams.copy(in, out);
        }
        return jar;
    }

    private String libraryFile() throws IOException {
        if (!LibraryLoader.isFromJar()) {
            return LibraryLoader.namedFile();
        }
        Path copy = newFile(".so");
        LibraryLoader.unpack(copy);
        return copy.toString();
    }

    /** The program and its arguments, to which a command's words are added. */
    public String[] command() {
        return command.toArray(new String[0]);
    }

    /** Says how this JVM loaded the library. */
    public String origin() {
        return "Java " + System.getProperty("java.version") + " loaded the native library " + LibraryLoader.origin();
    }

    @Override
    public void close() {
        temporary.forEach(LibraryLoader::delete);
    }
}
