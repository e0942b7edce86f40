package org.ferrocaffe.spark;

import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.ferrocaffe.internal.ClusterOps;
import org.ferrocaffe.internal.Resource;

/**
 * The one barrier of a stage's tasks in this executor. With several GPUs in a process, no rank may start NCCL's kernels
 * while another still allocates or loads modules, or the driver can deadlock.
 */
final class Meeting implements AutoCloseable {
    private static final Map<String, Meeting> OPEN = new HashMap<>();

    final Resource barrier;
    final int size;

    private final String key;
    private int present;

    private Meeting(String key, int size) {
        this.key = key;
        this.size = size;
        barrier = ClusterOps.get().barrier(size);
    }

    /** Each task joins once, and closes it once. The offers of all start with their executor's id and a space. */
    static Meeting join(TaskContext task, String[] offers) {
        String here = SparkEnv.get().executorId() + " ";
        int size = (int) Arrays.stream(offers).filter(offer -> offer.startsWith(here)).count();
        synchronized (OPEN) {
            Meeting meeting = OPEN.computeIfAbsent(task.stageId() + "." + task.stageAttemptNumber(),
                key -> new Meeting(key, size));
            meeting.present++;
            return meeting;
        }
    }

    /** Ends the waiting of all its ranks, unless all have left. */
    void abort(String cause) {
        synchronized (OPEN) {
            if (present > 0) {
                ClusterOps.get().abort(barrier, cause);
            }
        }
    }

    @Override
    public void close() {
        synchronized (OPEN) {
            if (--present == 0) {
                OPEN.remove(key);
                barrier.close();
            }
        }
    }
}
