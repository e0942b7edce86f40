package org.ferrocaffe.internal;

import java.io.IOException;
import java.io.InputStream;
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
    private final List<PrivateFile> temporary = new ArrayList<>();
    private final List<String> command = new ArrayList<>();

    /** The library must be loaded. */
    public ProbeLauncher() {
        command.add(Platform.java());
        // A small JVM, which leaves no files behind when a driver brings it down.
        command.addAll(Arrays.asList("-XX:+IgnoreUnrecognizedVMOptions", "-XX:+UseSerialGC", "-Xmx32m",
            "-XX:-UsePerfData", "-XX:+SuppressFatalErrorMessage", "--enable-native-access=ALL-UNNAMED",
            "-Djava.library.path=" + System.getProperty("java.library.path", "")));
        try {
            command.addAll(Arrays.asList("-cp", writeJar(), Probe.class.getName(), libraryFile()));
        } catch (IOException e) {
            close();
            throw new NativeLibraryException("cannot write the files of a second JVM: " + e);
        }
    }

    private String writeJar() throws IOException {
        PrivateFile jar = new PrivateFile(LibraryLoader.workingFolder(), ".jar");
        temporary.add(jar);
        String name = Probe.class.getName().replace('.', '/') + ".class";
        try (InputStream in = LibraryLoader.open("/" + name); ZipOutputStream out = new ZipOutputStream(jar.write())) {
            out.putNextEntry(new ZipEntry(name));
            Streams.copy(in, out);
        }
        return jar.path.toString();
    }

    private String libraryFile() throws IOException {
        if (!LibraryLoader.isFromJar()) {
            return LibraryLoader.namedFile();
        }
        PrivateFile copy = LibraryLoader.unpack(LibraryLoader.workingFolder());
        temporary.add(copy);
        return copy.path.toString();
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
        temporary.forEach(PrivateFile::close);
    }
}
