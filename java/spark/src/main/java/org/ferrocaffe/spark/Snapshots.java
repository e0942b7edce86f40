package org.ferrocaffe.spark;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Optional;
import java.util.UUID;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.Services;

/**
 * Caffe's snapshots at any Hadoop path. The driver writes them, so no executor's fate can lose one.
 *
 * <p>Beside each, {@code PREFIX_iter_N.run} holds the id of the run that wrote it, and no other resumes from it. A run
 * that finds its prefix taken writes under {@code PREFIX_ID}.
 */
final class Snapshots implements AutoCloseable {
    private static final String STATE = "\\.solverstate(\\.h5)?$";
    private static final String MARK = ".run";
    /** The prefixes of the fits that are running, which a tuner starts side by side. It is also their lock. */
    private static final List<Path> IN_USE = new ArrayList<>();

    private final HadoopFiles files;
    /** Null if the library can write to the prefix itself. */
    private final HadoopFiles.Scratch staging;
    /** Null if none are written. */
    private Path prefix;
    /** Null until {@link #begin}. */
    private String run;

    /** A snapshot that is there. */
    private static final class Found {
        private String state;
        private long iteration;
        /** Null if it has no mark: Caffe, the command or an older Ferrocaffe wrote it. */
        private String run;
    }

    /** Fails now if a snapshot would fail later. */
    Snapshots(HadoopFiles files, String prefix) {
        this.files = files;
        this.prefix = prefix.isEmpty() ? null : complete(prefix);
        if (this.prefix != null) {
            files.with("write snapshots to", this.prefix + "_probe_" + UUID.randomUUID(), (system, path) -> {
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

    static boolean isState(String path) {
        return Pattern.compile(STATE).matcher(path).find();
    }

    private static String weightsOf(String state) {
        return state.replaceFirst(STATE, ".caffemodel$1");
    }

    /**
     * Restores the run's latest snapshot up to an iteration, if {@code resumeFrom} is a prefix that has one, and
     * chooses where the run writes.
     */
    void begin(String id, String resumeFrom, int last, NativeSolver solver) {
        synchronized (IN_USE) {
            boolean resumes = !resumeFrom.isEmpty() && !isState(resumeFrom);
            if (resumes) {
                resume(id, complete(resumeFrom), last, solver);
            }
            // Only a run that may be resumed spares the files of others. Any other overwrites them, as Caffe does.
            if (prefix != null && (IN_USE.contains(prefix) || resumes && (!list(aside(prefix, id)).isEmpty()
                || list(prefix).stream().anyMatch(found -> found.run != null && !found.run.equals(id))))) {
                History.LOG.info("{} is another run's, so this one writes to {}", prefix, aside(prefix, id));
                prefix = aside(prefix, id);
            }
            run = id;
            IN_USE.add(prefix);
        }
    }

    private static Path aside(Path start, String id) {
        return start.suffix("_" + id);
    }

    private void resume(String id, Path start, int last, NativeSolver solver) {
        List<Found> all = list(start);
        Optional<Found> latest = Stream.concat(all.stream(), list(aside(start, id)).stream())
            .filter(found -> found.iteration <= last && (found.run == null || found.run.equals(id)))
            .max(Comparator.comparingLong(found -> found.iteration));
        if (!latest.isPresent()) {
            History.LOG.warn("{} has no snapshot of this definition, these parameters and these rows up to iteration "
                + "{}, so training starts afresh", start, last);
            return;
        }
        restore(solver, latest.get().state);
        if (latest.get().run == null) {
            History.LOG.warn("{} does not tell which run wrote it, so it is taken for this one's", latest.get().state);
            // No second run may take them too.
            all.stream().filter(found -> found.run == null && start.equals(prefix))
                .forEach(found -> mark(found.state.replaceFirst(STATE, ""), id));
        }
    }

    private List<Found> list(Path start) {
        Pattern pattern = Pattern.compile(Pattern.quote(start.getName()) + "_iter_(\\d{1,10})" + STATE);
        List<Found> all = new ArrayList<>();
        for (FileStatus file : files.with("list", start.getParent().toString(),
            (system, folder) -> system.exists(folder) ? system.listStatus(folder) : new FileStatus[0])) {
            Matcher name = pattern.matcher(file.getPath().getName());
            if (name.matches()) {
                Found found = new Found();
                found.state = file.getPath().toString();
                found.iteration = Long.parseLong(name.group(1));
                String mark = found.state.replaceFirst(STATE, MARK);
                found.run = files.with("find", mark, FileSystem::exists)
                    ? new String(files.read(mark), StandardCharsets.UTF_8).trim() : null;
                all.add(found);
            }
        }
        return all;
    }

    private void mark(String stem, String id) {
        files.write(stem + MARK, id.getBytes(StandardCharsets.UTF_8));
    }

    /** An old state goes first and the new one comes last, so that a state always has its mark and its weights. */
    void write(NativeSolver solver) {
        String stem = prefix + "_iter_" + solver.iteration();
        synchronized (IN_USE) {
            for (String ending : new String[] {".solverstate", ".solverstate.h5"}) {
                files.with("replace", stem + ending, (system, path) -> system.delete(path, false));
            }
            mark(stem, run);
            String state = Services.get().snapshot(solver);
            if (staging != null) {
                upload(weightsOf(state));
                state = upload(state);
            }
            History.LOG.info("Wrote the snapshot {}", state);
        }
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

    void restore(NativeSolver solver, String state) {
        History.LOG.info("Resuming from {}", state);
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
        synchronized (IN_USE) {
            if (run != null) {
                IN_USE.remove(prefix);
            }
        }
        if (staging != null) {
            staging.close();
        }
    }
}
