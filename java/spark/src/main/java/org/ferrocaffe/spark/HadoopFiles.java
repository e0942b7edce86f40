package org.ferrocaffe.spark;

import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.stream.Stream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FSDataInputStream;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.spark.SparkEnv;
import org.apache.spark.sql.SparkSession;
import org.ferrocaffe.FileException;
import org.ferrocaffe.internal.ScratchFolders;
import scala.Option;

/** Files at any Hadoop path, and local copies of them for the library. Failures are {@link FileException}s. */
final class HadoopFiles {
    private static final int MAX_BYTES = Integer.MAX_VALUE - 16;

    private final Configuration configuration;

    /** Something that is done with a file system. */
    interface Action<T> {
        T apply(FileSystem files, Path path) throws IOException;
    }

    HadoopFiles(Configuration configuration) {
        this.configuration = configuration;
    }

    /** With the settings of the driver's Spark, if that has started. */
    static HadoopFiles onDriver() {
        Option<SparkSession> spark = SparkSession.getActiveSession();
        spark = spark.isDefined() ? spark : SparkSession.getDefaultSession();
        return new HadoopFiles(
            spark.isEmpty() ? new Configuration() : spark.get().sparkContext().hadoopConfiguration());
    }

    <T> T with(String verb, String name, Action<T> action) {
        try {
            FileSystem files = new Path(name).getFileSystem(configuration);
            return action.apply(files, files.makeQualified(new Path(name)));
        } catch (IOException e) {
            throw failure(verb, name, e);
        }
    }

    static FileException failure(String verb, Object name, IOException cause) {
        FileException failure = new FileException("cannot " + verb + " " + name + ": " + cause);
        failure.initCause(cause);
        return failure;
    }

    Path qualified(String name) {
        return with("find", name, (files, path) -> path);
    }

    /** The name by which the library can open a qualified path, or null if it cannot. */
    static String localName(Path path) {
        return "file".equals(path.toUri().getScheme()) ? path.toUri().getPath() : null;
    }

    byte[] read(String name) {
        return with("read", name, (files, path) -> {
            long length = files.getFileStatus(path).getLen();
            if (length > MAX_BYTES) {
                throw new FileException(name + " is beyond the limit of 2 GiB");
            }
            byte[] contents = new byte[(int) length];
            try (FSDataInputStream stream = files.open(path)) {
                stream.readFully(contents);
            }
            return contents;
        });
    }

    /** The file appears under its name only when it is complete. */
    void write(String name, byte[] contents) {
        with("write", name, (files, path) -> {
            Path part = new Path(path.getParent(), "_" + path.getName() + ".part");
            try (OutputStream stream = files.create(part, true)) {
                stream.write(contents);
            }
            if (!files.rename(part, path) && !(files.delete(path, false) && files.rename(part, path))) {
                throw new IOException(part + " cannot be renamed");
            }
            return null;
        });
    }

    /** Copies a file into a scratch folder, and returns its name there. */
    String download(String name, Scratch folder) {
        return with("read", name, (files, path) -> {
            try (FSDataInputStream stream = files.open(path)) {
                java.nio.file.Path copy = folder.path.resolve(path.getName());
                Files.copy(stream, copy);
                return copy.toString();
            }
        });
    }

    /** A folder among Spark's local ones, which goes with its files when it is closed. */
    static final class Scratch implements AutoCloseable {
        final java.nio.file.Path path;

        Scratch() {
            String root = localRoot();
            try {
                path = ScratchFolders.create(Paths.get(root), "spark");
            } catch (IOException e) {
                throw failure("make a folder in", root, e);
            }
        }

        /** The first of Spark's local folders: YARN's, a standalone worker's, or the user's. */
        private static String localRoot() {
            String configured = SparkEnv.get() == null ? null : SparkEnv.get().conf().get("spark.local.dir", null);
            return Stream.of(System.getenv("LOCAL_DIRS"), System.getenv("SPARK_EXECUTOR_DIRS"),
                System.getenv("SPARK_LOCAL_DIRS"), configured).filter(list -> list != null && !list.isEmpty())
                .findFirst().map(list -> list.split("[," + File.pathSeparator + "]")[0])
                .orElse(System.getProperty("java.io.tmpdir"));
        }

        @Override
        public void close() {
            ScratchFolders.remove(path);
        }
    }
}
