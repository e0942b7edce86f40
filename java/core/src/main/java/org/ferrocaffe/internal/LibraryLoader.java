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
import java.util.zip.CRC32;
import org.ferrocaffe.NativeLibraryException;

/**
 * Loads the native library: the file that the user names, else the JAR's copy, else the library path.
 *
 * <p>The JAR's copy is unpacked to a private file that is deleted once loaded. So processes and class loaders never
 * share a file, none sees half of one, and nothing piles up.
 */
final class LibraryLoader {
    private static final String NAME = "ferrocaffe_jni";
    private static final String OVERRIDE = "ferrocaffe.library";
    private static final String PREFIX = "lib" + NAME + "-";
    /** A copy lives for a fraction of a second; an older one was left by a killed process. */
    private static final long ABANDONED_MILLIS = TimeUnit.MINUTES.toMillis(1);

    private LibraryLoader() {}

    static void load() {
        String override = System.getProperty(OVERRIDE);
        if (override != null) {
            try {
                System.load(Paths.get(override).toAbsolutePath().toString());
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

    private static boolean loadFromJar(StringBuilder attempts) {
        String platform = platform();
        String library = "/org/ferrocaffe/native/" + platform + "/" + System.mapLibraryName(NAME);
        if (LibraryLoader.class.getResource(library) == null) {
            attempts.append("\n  the JAR has no library for ").append(platform).append("; linux-x86_64 is supported");
            return false;
        }
        for (String folder : folders()) {
            try {
                unpackAndLoad(library, Paths.get(folder).toAbsolutePath());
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

    private static void unpackAndLoad(String library, Path folder) throws IOException {
        if (!Files.isDirectory(folder)) {
            Files.createDirectories(folder);
        }
        removeAbandonedCopies(folder);
        Path copy = Files.createTempFile(folder, PREFIX, ".so");
        try {
            CRC32 checksum = new CRC32();
            // Writing into the file, rather than replacing it, keeps it private to this user.
            try (InputStream in = open(library); OutputStream out = Files.newOutputStream(copy)) {
                byte[] block = new byte[1 << 16];
                for (int length = in.read(block); length >= 0; length = in.read(block)) {
                    out.write(block, 0, length);
                    checksum.update(block, 0, length);
                }
            }
            // Loading a truncated library would kill the process, and reading a JAR checks no sum.
            try (DataInputStream expected = new DataInputStream(open(library + ".crc32"))) {
                if (expected.readLong() != checksum.getValue()) {
                    throw new IOException("the JAR's library is damaged: its checksum is wrong");
                }
            }
            System.load(copy.toString());
        } finally {
            if (!copy.toFile().delete()) {
                copy.toFile().deleteOnExit();
            }
        }
    }

    private static InputStream open(String resource) throws IOException {
        InputStream stream = LibraryLoader.class.getResourceAsStream(resource);
        if (stream == null) {
            throw new IOException(resource + " is not in the JAR");
        }
        return stream;
    }

    private static void removeAbandonedCopies(Path folder) {
        long cutoff = System.currentTimeMillis() - ABANDONED_MILLIS;
        try (DirectoryStream<Path> copies = Files.newDirectoryStream(folder, PREFIX + "*.so")) {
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
