package org.ferrocaffe.javacpp.internal;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Locale;
import java.util.Set;
import java.util.WeakHashMap;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.Resource;

/** The target of a {@code DB}. Closing it ends its cursors and transactions. */
public final class Database {
    private final String backend;
    private final Set<Resource> cursors = Collections.newSetFromMap(new WeakHashMap<>());
    private String path;
    private Resource writer;

    public Database(String backend) {
        this.backend = backend.toLowerCase(Locale.ROOT);
        if (!"lmdb".equals(this.backend) && !"leveldb".equals(this.backend)) {
            throw new IllegalArgumentException("unknown database backend '" + backend + "': use lmdb or leveldb");
        }
    }

    public synchronized void open(String source, boolean write, boolean create) {
        close();
        if (write) {
            writer = DataOps.get().writer(source, backend, create);
        } else {
            DataOps.get().cursor(source).close();
        }
        path = source;
    }

    public synchronized void close() {
        cursors.forEach(Resource::close);
        cursors.clear();
        if (writer != null) {
            writer.close();
        }
        writer = null;
        path = null;
    }

    public synchronized Resource newCursor() {
        if (path == null) {
            throw new IllegalStateException("the database is not open");
        }
        Resource cursor = DataOps.get().cursor(path);
        cursors.add(cursor);
        return cursor;
    }

    public synchronized Batch newBatch() {
        if (writer == null) {
            throw new IllegalStateException("the database is not open for writing");
        }
        return new Batch(writer);
    }

    /** The target of a {@code Transaction}. */
    public static final class Batch {
        private final Resource writer;
        private final List<byte[][]> records = new ArrayList<>();

        private Batch(Resource writer) {
            this.writer = writer;
        }

        public synchronized void put(byte[] key, byte[] value) {
            records.add(new byte[][] {key, value});
        }

        /** Stores all the records or none. */
        public synchronized void commit() {
            synchronized (writer) {
                DataOps.get().endStaging(writer, false);
                records.forEach(record -> DataOps.get().stage(writer, record[0], record[1]));
                DataOps.get().endStaging(writer, true);
            }
            records.clear();
        }
    }
}
