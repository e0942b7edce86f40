package org.ferrocaffe.spark;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Comparator;
import java.util.Optional;
import java.util.regex.Pattern;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.Path;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.Services;

/** Caffe's snapshots at any Hadoop path. The driver writes them, so no executor's fate can lose one. */
final class Snapshots implements AutoCloseable {
    private static final String STATE = "\\.solverstate(\\.h5)?$";

    private final HadoopFiles files;
    /** Null if none are written. */
    private final Path prefix;
    /** Null if the library can write to the prefix itself. */
    private final HadoopFiles.Scratch staging;

    /** Fails now if a snapshot would fail later. */
    Snapshots(HadoopFiles files, String prefix) {
        this.files = files;
        this.prefix = prefix.isEmpty() ? null : complete(prefix);
        if (this.prefix != null) {
            files.with("write snapshots to", this.prefix + "_probe", (system, path) -> {
                system.create(path, true).close();
                return system.delete(path, false);
            });
        }
        staging = this.prefix == null || HadoopFiles.localName(this.prefix) != null ? null : new HadoopFiles.Scratch();
    }

    /** A prefix that names a folder means files within it. */
    private Path complete(String given) {
        return files.with("find", given, (system, path) ->
            given.endsWith("/") || system.exists(path) && system.getFileStatus(path).isDirectory()
                ? new Path(path, "snapshot") : path);
    }

    boolean areWritten() {
        return prefix != null;
    }

    /** The prefix for the library. */
    String localPrefix() {
        return prefix == null ? ""
            : staging == null ? HadoopFiles.localName(prefix) : staging.path.resolve(prefix.getName()).toString();
    }

    private static String weightsOf(String state) {
        return state.replaceFirst(STATE, ".caffemodel$1");
    }

    /** The weights arrive first, so that a state always has them. Returns the state's path. */
    String write(NativeSolver solver) {
        String state = Services.get().snapshot(solver);
        if (staging == null) {
            return state;
        }
        upload(weightsOf(state));
        return upload(state);
    }

    private String upload(String name) {
        java.nio.file.Path local = Paths.get(name);
        String target = new Path(prefix.getParent(), local.getFileName().toString()).toString();
        try {
            files.write(target, Files.readAllBytes(local));
            Files.delete(local);
        } catch (IOException e) {
            throw HadoopFiles.failure("read", name, e);
        }
        return target;
    }

    /** The solverstate that a path names: itself, or the latest with that prefix. */
    Optional<String> find(String given) {
        if (Pattern.compile(STATE).matcher(given).find()) {
            return Optional.of(given);
        }
        Path start = complete(given);
        Pattern name = Pattern.compile(Pattern.quote(start.getName()) + "_iter_(\\d{1,10})" + STATE);
        FileStatus[] all = files.with("list", start.getParent().toString(),
            (system, folder) -> system.exists(folder) ? system.listStatus(folder) : new FileStatus[0]);
        return Arrays.stream(all).map(FileStatus::getPath).filter(path -> name.matcher(path.getName()).matches())
            .max(Comparator.comparingLong(path -> Long.parseLong(name.matcher(path.getName()).replaceFirst("$1"))))
            .map(Path::toString);
    }

    void restore(NativeSolver solver, String state) {
        String local = HadoopFiles.localName(files.qualified(state));
        if (local != null) {
            solver.restore(local);
            return;
        }
        try (HadoopFiles.Scratch folder = new HadoopFiles.Scratch()) {
            files.download(weightsOf(state), folder);
            solver.restore(files.download(state, folder));
        }
    }

    @Override
    public void close() {
        if (staging != null) {
            staging.close();
        }
    }
}
