package org.ferrocaffe.internal;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.util.zip.CRC32;

/** Reads streams to their ends. Each method returns the CRC-32 of what it read. */
final class Streams {
    private Streams() {}

    static long copy(InputStream in, OutputStream out) throws IOException {
        CRC32 checksum = new CRC32();
        byte[] block = new byte[1 << 16];
        for (int length = in.read(block); length >= 0; length = in.read(block)) {
            if (out != null) {
                out.write(block, 0, length);
            }
            checksum.update(block, 0, length);
        }
        return checksum.getValue();
    }

    static long checksum(InputStream in) throws IOException {
        return copy(in, null);
    }
}
