package org.ferrocaffe.internal;

import java.io.DataInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.nio.file.DirectoryStream;
import java.nio.file.Files;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.LinkedHashSet;
import java.util.Locale;
import java.util.Set;
import java.util.concurrent.TimeUnit;
import java.util.logging.Level;
import org.ferrocaffe.NativeLibraryException;

/**
 * Loads the native library: the file that the user names, else the JAR's copy, else the library path.
 *
 * <p>The JAR's copy is unpacked to a private file that is deleted once loaded. So processes and class loaders never
 * share a file, none sees half of one, and nothing piles up.
 */
final class LibraryLoader {
    static final String NAME = "ferrocaffe_jni";
    private static final String OVERRIDE = "ferrocaffe.library";
    private static final String PREFIX = "lib" + NAME + "-";
    /** A copy lives for a fraction of a second; an older one was left by a killed process. */
    private static final long ABANDONED_MILLIS = TimeUnit.MINUTES.toMillis(1);

    /** The folder from which the JAR's copy was loaded, if it was. */
    private static volatile Path unpackedIn;
    /** The file that the user named, if that was loaded. */
    private static volatile String namedFile = "";

    private LibraryLoader() {}

    static void load() {
        String override = System.getProperty(OVERRIDE);
        if (override != null) {
            try {
                String file = Paths.get(override).toAbsolutePath().toString();
                System.load(file);
                namedFile = file;
                return;
            } catch (UnsatisfiedLinkError | InvalidPathException e) {
                throw new NativeLibraryException("cannot load -D" + OVERRIDE + "=" + override + ": " + e.getMessage());
            }
        }
        StringBuilder attempts = new StringBuilder();
        if (loadFromJar(attempts)) {
            return;
        }
        try {
            System.loadLibrary(NAME);
        } catch (UnsatisfiedLinkError e) {
            throw new NativeLibraryException("cannot load Ferrocaffe's native library:" + attempts
                + "\n  " + e.getMessage()
                + "\nSet -Dferrocaffe.cache_dir to a writable folder that allows execution, or -D" + OVERRIDE
                + " to the library's file.");
        }
    }

    static boolean isFromJar() {
        return unpackedIn != null;
    }

    static String namedFile() {
        return namedFile;
    }

    static String origin() {
        return isFromJar() ? "from the JAR, by way of " + unpackedIn
            : namedFile.isEmpty() ? "from java.library.path" : namedFile;
    }

    private static String resource() {
        return "/org/ferrocaffe/native/" + platform() + "/" + System.mapLibraryName(NAME);
    }

    private static boolean loadFromJar(StringBuilder attempts) {
        if (LibraryLoader.class.getResource(resource()) == null) {
            attempts.append("\n  the JAR has no library for ").append(platform())
                .append("; linux-x86_64 is supported");
            return false;
        }
        for (String folder : folders()) {
            try {
                unpackAndLoad(Paths.get(folder).toAbsolutePath());
                return true;
            } catch (IOException | UnsatisfiedLinkError | InvalidPathException | SecurityException e) {
                attempts.append("\n  ").append(folder).append(": ").append(e);
            }
        }
        return false;
    }

    private static String platform() {
        String system = System.getProperty("os.name").toLowerCase(Locale.ROOT).replace(' ', '_');
        String processor = System.getProperty("os.arch");
        return system + "-" + ("amd64".equals(processor) ? "x86_64" : processor);
    }

    private static Set<String> folders() {
        Set<String> folders = new LinkedHashSet<>();
        folders.add(System.getProperty("ferrocaffe.cache_dir", System.getenv("FERROCAFFE_CACHE_DIR")));
        folders.add(System.getProperty("java.io.tmpdir"));
        folders.add(System.getProperty("user.home") + "/.cache/ferrocaffe");
        folders.add("/var/tmp");
        folders.add("/dev/shm");
        folders.add(System.getProperty("user.dir"));
        folders.removeIf(folder -> folder == null || folder.isEmpty());
        return folders;
    }

    private static void unpackAndLoad(Path folder) throws IOException {
        Path copy = newPrivateFile(folder, ".so");
        try {
            unpack(copy);
            System.load(copy.toString());
            unpackedIn = folder;
        } finally {
            delete(copy);
        }
    }

    /** Makes a file for another JVM to load soon. If this one is killed, a later one removes it. */
    static Path newPrivateFile(String suffix) throws IOException {
        return newPrivateFile(isFromJar() ? unpackedIn : Paths.get(System.getProperty("java.io.tmpdir")), suffix);
    }

    private static Path newPrivateFile(Path folder, String suffix) throws IOException {
        if (!Files.isDirectory(folder)) {
            Files.createDirectories(folder);
        }
        removeAbandonedCopies(folder);
        return Files.createTempFile(folder, PREFIX, suffix);
    }

    static void unpack(Path copy) throws IOException {
        // Writing into the file, rather than replacing it, keeps it private to this user.
        try (InputStream in = open(resource()); OutputStream out = Files.newOutputStream(copy);
            DataInputStream expected = new DataInputStream(open(resource() + ".crc32"))) {
            // Loading a truncated library would kill the process, and reading a JAR checks no sum.
            if (Streams.copy(in, out) != expected.readLong()) {
                throw new IOException("the JAR's library is damaged: its checksum is wrong");
            }
        }
    }

    static void delete(Path file) {
        if (!file.toFile().delete()) {
            file.toFile().deleteOnExit();
        }
    }

    static InputStream open(String resource) throws IOException {
        InputStream stream = LibraryLoader.class.getResourceAsStream(resource);
        if (stream == null) {
            throw new IOException(resource + " is not in the JAR");
        }
        return stream;
    }

    private static void removeAbandonedCopies(Path folder) {
        long cutoff = System.currentTimeMillis() - ABANDONED_MILLIS;
        try (DirectoryStream<Path> copies = Files.newDirectoryStream(folder, PREFIX + "*.{so,jar}")) {
            for (Path copy : copies) {
                if (copy.toFile().lastModified() < cutoff && !copy.toFile().delete()) {
                    Engine.LOG.fine("cannot remove " + copy);
                }
            }
        } catch (IOException e) {
            Engine.LOG.log(Level.FINE, "cannot list " + folder, e);
        }
    }
}
