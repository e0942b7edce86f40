package org.ferrocaffe;

import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Optional;
import org.ferrocaffe.internal.Services;

/** The state, at one moment, of the cache of GPU kernels, tuning results and unpacked CUDA libraries. */
public final class KernelCache {
    private final Path folder;
    private final long entries;
    private final long bytes;

    private KernelCache(Path folder, long entries, long bytes) {
        this.folder = folder;
        this.entries = entries;
        this.bytes = bytes;
    }

    /** Looks at the cache, as {@code ferrocaffe cache info} does. */
    public static KernelCache info() {
        String[] facts = Services.get().cacheInfo();
        return facts.length == 0
            ? new KernelCache(null, 0, 0)
            : new KernelCache(Paths.get(facts[0]), Long.parseLong(facts[1]), Long.parseLong(facts[2]));
    }

    /**
     * Removes all that Ferrocaffe keeps there, and returns the bytes freed. Running nets are not disturbed.
     *
     * @throws FileException if an entry cannot be removed
     */
    public static long clear() {
        return Services.get().clearCache();
    }

    /** Returns the folder. There is none if neither {@code ferrocaffe.cache_dir} nor a home folder is set. */
    public Optional<Path> folder() {
        return Optional.ofNullable(folder);
    }

    /** Returns the number of entries. */
    public long entries() {
        return entries;
    }

    /** Returns the space that they take on the disk. */
    public long bytes() {
        return bytes;
    }

    @Override
    public String toString() {
        return folder == null ? "no cache" : folder + ": " + entries + " entries, " + bytes + " bytes";
    }
}
