package org.ferrocaffe;

import java.nio.file.Path;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import org.ferrocaffe.internal.PhotoOps;

/** Reads the names of a model's classes, for a {@link Classifier} or a {@link Detector}. */
public final class Labels {
    private Labels() {}

    /**
     * Reads a file with one name on each line, or SSD's label map, in UTF-8 or as its byte-order mark says.
     *
     * @return the names by class; a class without a name has the empty one
     * @throws FileException if the file is unreadable, names no class, or has a name that is not valid text
     */
    public static List<String> read(Path file) {
        String[] names = PhotoOps.get().parseLabels(Sources.read(file), file.toString());
        return Collections.unmodifiableList(Arrays.asList(names));
    }
}
