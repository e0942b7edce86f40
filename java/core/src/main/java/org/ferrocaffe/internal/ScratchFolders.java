package org.ferrocaffe.internal;

import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.channels.OverlappingFileLockException;
import java.nio.file.DirectoryIteratorException;
import java.nio.file.DirectoryStream;
import java.nio.file.Files;
import java.nio.file.LinkOption;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.nio.file.attribute.UserPrincipal;
import java.util.Map;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.logging.Level;

/**
 * Private temporary folders. Each holds a file that its process keeps locked, so a later process can tell those of
 * killed ones, and removes them.
 */
public final class ScratchFolders {
    private static final String PREFIX = "ferrocaffe-";
    private static final String LOCK = ".ferrocaffe-lock";
    /** Closing a file lifts all of a process's locks on it, so every class loader must know its process's folders. */
    private static final String PROCESS = "-" + System.getProperties()
        .computeIfAbsent("ferrocaffe.internal.process", key -> UUID.randomUUID().toString()) + "-";

    private static final Map<Path, FileChannel> LOCKS = new ConcurrentHashMap<>();
    private static final Set<Path> SEARCHED = ConcurrentHashMap.newKeySet();

    private ScratchFolders() {}

    /** Makes a folder in {@code parent}, with {@code purpose} in its name. */
    public static Path create(Path parent, String purpose) throws IOException {
        Path folder = Files.createTempDirectory(Files.createDirectories(parent), PREFIX + purpose + PROCESS);
        try {
            FileChannel lock = FileChannel.open(Files.createFile(folder.resolve(LOCK)), StandardOpenOption.WRITE);
            LOCKS.put(folder, lock);
            lock.lock();
            // An empty file has not been locked yet, or cannot be.
            lock.write(ByteBuffer.allocate(1));
        } catch (IOException e) {
            Engine.LOG.log(Level.FINE, "cannot lock " + folder, e);
        }
        if (SEARCHED.add(parent)) {
            removeAbandoned(parent, Files.getOwner(folder));
        }
        return folder;
    }

    /** As {@link #create}, for a folder that is needed until the JVM exits. Its files must ask to be deleted too. */
    static Path createUntilExit(Path parent, String purpose) throws IOException {
        Path folder = create(parent, purpose);
        // Windows keeps loaded libraries, and it takes the lock's file for a later process to remove them.
        if (!Platform.IS_WINDOWS) {
            folder.toFile().deleteOnExit();
            folder.resolve(LOCK).toFile().deleteOnExit();
        }
        return folder;
    }

    /** Removes a folder with its files. What resists is left to a later process. */
    public static void remove(Path folder) {
        try {
            FileChannel lock = LOCKS.remove(folder);
            if (lock != null) {
                lock.close();
            }
            File[] files = folder.toFile().listFiles((parent, name) -> !LOCK.equals(name));
            for (int i = 0; files != null && i < files.length; i++) {
                Files.deleteIfExists(files[i].toPath());
            }
            Files.deleteIfExists(folder.resolve(LOCK));
            Files.deleteIfExists(folder);
        } catch (IOException e) {
            Engine.LOG.log(Level.FINE, "cannot remove " + folder, e);
        }
    }

    private static void removeAbandoned(Path parent, UserPrincipal user) {
        try (DirectoryStream<Path> folders = Files.newDirectoryStream(parent, PREFIX + "*")) {
            for (Path folder : folders) {
                if (!folder.getFileName().toString().contains(PROCESS) && isAbandoned(folder, user)) {
                    remove(folder);
                }
            }
        } catch (IOException | DirectoryIteratorException e) {
            Engine.LOG.log(Level.FINE, "cannot list " + parent, e);
        }
    }

    private static boolean isAbandoned(Path folder, UserPrincipal user) {
        try {
            if (!Files.isDirectory(folder, LinkOption.NOFOLLOW_LINKS) || !user.equals(Files.getOwner(folder))) {
                return false;
            }
            try (FileChannel lock = FileChannel.open(folder.resolve(LOCK), StandardOpenOption.WRITE)) {
                return lock.size() > 0 && lock.tryLock() != null;
            }
        } catch (IOException | OverlappingFileLockException e) {
            return false;
        }
    }
}
