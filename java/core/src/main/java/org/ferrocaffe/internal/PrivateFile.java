package org.ferrocaffe.internal;

import java.io.Closeable;
import java.io.File;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.DirectoryIteratorException;
import java.nio.file.DirectoryStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.TimeUnit;
import java.util.logging.Level;

/**
 * A file for a JVM to load soon. Processes and class loaders never share one, so none sees half of one.
 *
 * <p>Closing deletes it. What a killed process leaves, or Windows keeps because it is a loaded DLL, is removed when the
 * next one is made in that folder.
 */
final class PrivateFile implements Closeable {
    private static final String PREFIX = "lib" + LibraryLoader.NAME + "-";
    /** It is needed for a fraction of a second; an older one was left by a killed process. */
    private static final long ABANDONED_MILLIS = TimeUnit.MINUTES.toMillis(1);

    final Path path;
    /** Windows deletes no file that {@code java.io} has open. */
    private final FileInputStream guard;

    PrivateFile(Path folder, String suffix) throws IOException {
        if (!Files.isDirectory(folder)) {
            Files.createDirectories(folder);
        }
        removeAbandoned(folder);
        path = Files.createTempFile(folder, PREFIX, suffix);
        guard = new FileInputStream(path.toFile());
    }

    /** Writing into the file, rather than replacing it, keeps it private to this user. */
    OutputStream write() throws IOException {
        return Files.newOutputStream(path);
    }

    @Override
    public void close() {
        try {
            guard.close();
            Files.deleteIfExists(path);
        } catch (IOException e) {
            Engine.LOG.log(Level.FINE, path + " is left to a later process", e);
        }
    }

    private static void removeAbandoned(Path folder) {
        long cutoff = System.currentTimeMillis() - ABANDONED_MILLIS;
        try (DirectoryStream<Path> files = Files.newDirectoryStream(folder, PREFIX + "*.{so,dylib,dll,jar}")) {
            for (Path path : files) {
                File file = path.toFile();
                // A file has its guard before its first byte, so Windows itself refuses for those that are needed.
                boolean mayGo = file.lastModified() < cutoff || Platform.IS_WINDOWS && file.length() > 0;
                if (mayGo && !file.delete()) {
                    Engine.LOG.fine("cannot remove " + file);
                }
            }
        } catch (IOException | DirectoryIteratorException e) {
            Engine.LOG.log(Level.FINE, "cannot list " + folder, e);
        }
    }
}
