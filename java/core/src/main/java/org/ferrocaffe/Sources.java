package org.ferrocaffe;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.Services;

/** Reads what the library cannot open itself: streams, and the paths of other file systems, such as a JAR's. */
final class Sources {
    /** Just under protobuf's limit and that of an array. */
    private static final int MAX_BYTES = Integer.MAX_VALUE - 16;

    private Sources() {}

    static boolean isLocal(Path path) {
        return path.getFileSystem() == FileSystems.getDefault();
    }

    /** The name by which the library opens a file. */
    static String localName(Path path) {
        if (!isLocal(path)) {
            throw new IllegalArgumentException(path.toUri() + " is not on the default file system");
        }
        return path.toString();
    }

    /** A net's prototxt, as wire bytes. */
    static byte[] definition(Path prototxt) {
        return isLocal(prototxt)
            ? Engine.get().readText(Engine.NET, prototxt.toString())
            : Services.get().parseNet(read(prototxt), prototxt.toString());
    }

    static byte[] read(Path file) {
        try (InputStream stream = Files.newInputStream(file)) {
            return read(stream, file.toString());
        } catch (IOException e) {
            throw unreadable(file.toString(), e);
        }
    }

    static byte[] read(InputStream stream, String source) {
        if (stream == null) {
            throw new IllegalArgumentException(source + " is null; getResourceAsStream gives that for a missing file");
        }
        ByteArrayOutputStream contents = new ByteArrayOutputStream();
        byte[] block = new byte[1 << 16];
        try {
            for (int length = stream.read(block); length >= 0; length = stream.read(block)) {
                if (length > MAX_BYTES - contents.size()) {
                    throw new FileException(source + " is beyond the limit of 2 GiB");
                }
                contents.write(block, 0, length);
            }
        } catch (IOException e) {
            throw unreadable(source, e);
        }
        return contents.toByteArray();
    }

    private static FileException unreadable(String source, IOException cause) {
        FileException failure = new FileException("cannot read " + source + ": " + cause);
        failure.initCause(cause);
        return failure;
    }
}
