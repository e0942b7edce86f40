package org.ferrocaffe.spark;

import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.stream.Stream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FSDataInputStream;
import org.apache.hadoop.fs.FileAlreadyExistsException;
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

    final Configuration configuration;

    /** Something that is done with a file system. */
    interface Action<T> {
        T apply(FileSystem files, Path path) throws IOException;
    }

    HadoopFiles(Configuration configuration) {
        this.configuration = configuration;
    }

    /** With the settings that Spark SQL uses: the context's, and what {@code spark.conf.set} has added. */
    static HadoopFiles of(SparkSession spark) {
        return new HadoopFiles(spark.sessionState().newHadoopConf());
    }

    /** With the settings of the driver's session, if that has started. */
    static HadoopFiles onDriver() {
        Option<SparkSession> spark = SparkSession.getActiveSession();
        spark = spark.isDefined() ? spark : SparkSession.getDefaultSession();
        return spark.isEmpty() ? new HadoopFiles(new Configuration()) : of(spark.get());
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
            if (!rename(files, part, path) && !(files.delete(path, false) && rename(files, part, path))) {
                throw new IOException(part + " cannot be renamed");
            }
            return null;
        });
    }

    /** Where the target exists, HDFS returns false and S3A throws. */
    private static boolean rename(FileSystem files, Path source, Path target) throws IOException {
        try {
            return files.rename(source, target);
        } catch (FileAlreadyExistsException e) {
            return false;
        }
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
