package org.ferrocaffe.spark;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.function.BiPredicate;
import java.util.function.Supplier;
import org.apache.spark.TaskContext;
import org.apache.spark.util.TaskCompletionListener;

/** What stays in an executor between tasks. Each is only a cache: a task that misses it makes it again. */
final class Residents {
    private static final long IDLE_NANOS = TimeUnit.MINUTES.toNanos(5);
    private static final long SWEEP_MILLIS = 10_000;
    private static final Map<String, Entry> ENTRIES = new HashMap<>();
    private static boolean sweeping;

    private Residents() {}

    /** It holds native memory or files. */
    interface Resident {
        void close();
    }

    private static final class Entry {
        private volatile Resident resident;
        private int users;
        private long lastUse;
    }

    /** Finds or makes a resident, which stays open at least until the calling task ends. */
    static <T extends Resident> T borrow(String key, Class<T> type, Supplier<T> make) {
        Entry entry = enter(key);
        TaskContext.get().addTaskCompletionListener((TaskCompletionListener) task -> leave(entry));
        synchronized (entry) {
            if (entry.resident == null) {
                entry.resident = make.get();
            }
            return type.cast(entry.resident);
        }
    }

    /** Closes the unused ones whose keys start so. */
    static void evict(String start) {
        evict((key, entry) -> key.startsWith(start));
    }

    static synchronized List<String> keys() {
        return new ArrayList<>(ENTRIES.keySet());
    }

    private static synchronized Entry enter(String key) {
        Entry entry = ENTRIES.computeIfAbsent(key, unused -> new Entry());
        entry.users++;
        if (!sweeping) {
            Background.start("ferrocaffe-sweeper", Residents::sweep);
            sweeping = true;
        }
        return entry;
    }

    private static synchronized void leave(Entry entry) {
        entry.users--;
        entry.lastUse = System.nanoTime();
    }

    private static void evict(BiPredicate<String, Entry> isDue) {
        List<Entry> evicted = new ArrayList<>();
        synchronized (Residents.class) {
            ENTRIES.entrySet().removeIf(known -> known.getValue().users == 0
                && isDue.test(known.getKey(), known.getValue()) && evicted.add(known.getValue()));
        }
        evicted.stream().filter(entry -> entry.resident != null).forEach(entry -> entry.resident.close());
    }

    private static void sweep() {
        while (keepsSweeping(Background.pause(SWEEP_MILLIS))) {
            evict((key, entry) -> System.nanoTime() - entry.lastUse > IDLE_NANOS);
        }
    }

    private static synchronized boolean keepsSweeping(boolean slept) {
        sweeping = slept && !ENTRIES.isEmpty();
        return sweeping;
    }
}
