package org.ferrocaffe.spark;

import java.io.Serializable;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.Base64;
import org.apache.spark.BarrierTaskContext;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaRDD;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.internal.ClusterOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeSolver;
import org.ferrocaffe.internal.Resource;
import scala.collection.Iterator;
import scala.runtime.AbstractFunction1;

/** Joins the solvers of a barrier stage's tasks into a group that averages gradients at every step. */
final class AllReduce {
    private static final String ON_CPU = "cpu";
    private static final String EXCUSED = "excused";
    /** Lets the excused task's own failure, which tells Spark what to compute again, reach the driver first. */
    private static final long EXCUSE_MILLIS = 2000;
    private static final long WATCH_MILLIS = 100;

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

    static void during(Runnable steps, NativeSolver solver, int workers, int timeout) {
        BarrierTaskContext task = BarrierTaskContext.get();
        ClusterOps cluster = ClusterOps.get();
        boolean onCpu = solver.net().device() == Engine.CPU;
        String[] offers = task.allGather(onCpu ? ON_CPU : task.partitionId() == 0 ? encode(cluster.newGroupId()) : "");
        if (Arrays.asList(offers).contains(EXCUSED)) {
            Background.pause(EXCUSE_MILLIS);
            throw new IllegalStateException("another worker could not get its rows");
        }
        if (Arrays.stream(offers).anyMatch(offer -> ON_CPU.equals(offer) != onCpu)) {
            throw new DeviceException("some workers have a GPU and some have none; allreduce cannot mix them");
        }
        try (Resource barrier = cluster.barrier()) {
            // When a task or an executor is lost, Spark kills the stage's other tasks, which may be waiting in NCCL.
            Thread watcher = Background.start("ferrocaffe-watcher", () -> watch(task, barrier));
            try {
                if (onCpu) {
                    cluster.joinOnHost(solver, values -> averageThroughDriver(task, values));
                } else {
                    cluster.join(solver, decode(offers[0]), task.partitionId(), workers, timeout, barrier);
                }
                steps.run();
            } finally {
                cluster.leave(solver);
                synchronized (watcher) {
                    watcher.interrupt();
                }
            }
        }
    }

    private static void watch(BarrierTaskContext task, Resource barrier) {
        while (Background.pause(WATCH_MILLIS)) {
            // The barrier is open until this thread has been interrupted.
            synchronized (Thread.currentThread()) {
                if (task.isInterrupted() && !Thread.currentThread().isInterrupted()) {
                    ClusterOps.get().abort(barrier, "Spark has killed the task");
                }
            }
        }
    }

    private static void averageThroughDriver(BarrierTaskContext task, ByteBuffer values) {
        byte[] own = new byte[values.remaining()];
        values.duplicate().get(own);
        String[] all = task.allGather(encode(own));
        float[] means = new float[own.length / Float.BYTES];
        for (String message : all) {
            FloatBuffer given = ByteBuffer.wrap(decode(message)).order(ByteOrder.nativeOrder()).asFloatBuffer();
            for (int index = 0; index < means.length; index++) {
                means[index] += given.get(index) / all.length;
            }
        }
        values.order(ByteOrder.nativeOrder()).asFloatBuffer().put(means);
    }

    private static String encode(byte[] bytes) {
        return Base64.getEncoder().encodeToString(bytes);
    }

    private static byte[] decode(String text) {
        return Base64.getDecoder().decode(text);
    }
}
