package org.ferrocaffe.spark;

import java.io.Serializable;
import java.net.SocketTimeoutException;
import java.util.Arrays;
import java.util.Base64;
import org.apache.spark.BarrierTaskContext;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaRDD;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.internal.ClusterOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeSolver;
import scala.collection.Iterator;
import scala.runtime.AbstractFunction1;

/** Joins the solvers of a barrier stage's tasks into a group that averages gradients at every step. */
final class AllReduce {
    private static final String ON_CPU = "cpu ";
    private static final String ON_GPU = "gpu ";
    private static final String EXCUSED = "excused";
    /** Lets the excused task's own failure, which tells Spark what to compute again, reach the driver first. */
    private static final long EXCUSE_MILLIS = 2000;
    /** How long a task whose neighbour has failed waits to be killed. */
    private static final long KILL_MILLIS = 10_000;
    private static final long WATCH_MILLIS = 100;
    private static final String[] ENCRYPTION = {
        "spark.network.crypto.enabled", "spark.authenticate.enableSaslEncryption", "spark.ssl.rpc.enabled",
    };

    private AllReduce() {}

    private static final class Unchanged<T> extends AbstractFunction1<Iterator<T>, Iterator<T>>
        implements Serializable {
        private static final long serialVersionUID = 1;

        @Override
        public Iterator<T> apply(Iterator<T> items) {
            return items;
        }
    }

    /** Makes the stage that reads the items a barrier stage. */
    static <T> JavaRDD<T> asBarrier(JavaRDD<T> items) {
        return items.rdd().barrier().mapPartitions(new Unchanged<>(), false, items.classTag()).toJavaRDD();
    }

    /**
     * Tells the other tasks, if this is a barrier stage, that this one will not join them. After a failure to fetch
     * shuffled rows Spark does not kill them, and they would keep for ever the slots that the next attempt needs.
     */
    static void excuse(TaskContext task) {
        if (task instanceof BarrierTaskContext) {
            ((BarrierTaskContext) task).allGather(EXCUSED);
        }
    }

    /** Spark's own exchange between tasks takes a second, so it serves only to find the others. */
    static void during(Runnable steps, NativeSolver solver, int workers, int timeout) {
        BarrierTaskContext task = BarrierTaskContext.get();
        try {
            if (solver.net().device() == Engine.CPU || !ClusterOps.get().gpusUseNccl()) {
                onCpus(steps, solver, task, timeout);
            } else {
                onGpus(steps, solver, task, workers, timeout);
            }
        } finally {
            ClusterOps.get().leave(solver);
        }
    }

    /** Returns the offers of all, by rank. */
    private static String[] gather(BarrierTaskContext task, String kind, String offer) {
        String[] offers = task.allGather(kind + offer);
        if (Arrays.asList(offers).contains(EXCUSED)) {
            Background.pause(EXCUSE_MILLIS);
            throw new IllegalStateException("another worker could not get its rows");
        }
        if (!Arrays.stream(offers).allMatch(other -> other.startsWith(kind))) {
            throw new DeviceException("some workers have a GPU and some have none; allreduce cannot mix them");
        }
        return Arrays.stream(offers).map(other -> other.substring(kind.length())).toArray(String[]::new);
    }

    /** The ring would send gradients in the clear, past a cluster that was told to encrypt its traffic. */
    static void checkUnencrypted(SparkConf settings) {
        for (String setting : ENCRYPTION) {
            if (settings.getBoolean(setting, false)) {
                throw new IllegalStateException(setting + " is set, but allreduce without GPUs cannot encrypt the "
                    + "gradients that it sends; use the mode average");
            }
        }
    }

    private static void onCpus(Runnable steps, NativeSolver solver, BarrierTaskContext task, int timeout) {
        checkUnencrypted(SparkEnv.get().conf());
        try (Ring ring = new Ring(SparkEnv.get().blockManager().blockManagerId().host(), timeout,
            Worker::checkNotKilled)) {
            ring.connect(task.partitionId(), gather(task, ON_CPU, ring.offer()));
            ClusterOps.get().joinOnHost(solver, ring);
            steps.run();
        } catch (Ring.LostNeighbour e) {
            // Spark reports the first failure that it hears of, which must be the neighbour's. Then it kills this task.
            boolean hasLeft = !(e.getCause() instanceof SocketTimeoutException);
            for (long waited = 0; hasLeft && waited < KILL_MILLIS && Background.pause(WATCH_MILLIS);) {
                Worker.checkNotKilled();
                waited += WATCH_MILLIS;
            }
            throw e;
        }
    }

    private static void onGpus(Runnable steps, NativeSolver solver, BarrierTaskContext task, int workers, int timeout) {
        ClusterOps cluster = ClusterOps.get();
        String id = task.partitionId() == 0 ? Base64.getEncoder().encodeToString(cluster.newGroupId()) : "";
        String[] offers = gather(task, ON_GPU, SparkEnv.get().executorId() + " " + id);
        byte[] group = Base64.getDecoder().decode(offers[0].split(" ")[1]);
        try (Meeting meeting = Meeting.join(task, offers)) {
            // When a task or an executor is lost, Spark kills the stage's other tasks, which may be waiting in NCCL.
            Thread watcher = Background.start("ferrocaffe-watcher", () -> watch(task, meeting));
            try {
                cluster.join(solver, group, task.partitionId(), workers, timeout, meeting.barrier);
                steps.run();
            } catch (RuntimeException | Error e) {
                meeting.abort("worker " + task.partitionId() + " has failed: " + e.getMessage());
                throw e;
            } finally {
                watcher.interrupt();
            }
        }
    }

    private static void watch(BarrierTaskContext task, Meeting meeting) {
        while (Background.pause(WATCH_MILLIS)) {
            if (task.isInterrupted()) {
                meeting.abort("Spark has killed the task");
            }
        }
    }
}
