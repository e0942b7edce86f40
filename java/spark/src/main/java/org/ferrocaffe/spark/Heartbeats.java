package org.ferrocaffe.spark;

import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkContext;
import org.apache.spark.scheduler.ExecutorProcessLost;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerExecutorMetricsUpdate;
import org.apache.spark.scheduler.cluster.CoarseGrainedSchedulerBackend;
import scala.Option;

/**
 * Gives up executors whose host has gone silent, which Spark does only after two to three minutes. All workers wait for
 * such a one. Whoever sets {@code spark.network.timeout} has decided that matter.
 */
final class Heartbeats extends SparkListener {
    private static final int MISSED = 3;
    private static final long LEAST_MILLIS = 30_000;
    /** A look that comes later than this tells of a pause of the driver, not of an executor. */
    private static final long LOOK_MILLIS = 1000;
    private static final String DRIVER = "driver";

    /** The silence that ends an executor. */
    final long limitMillis;

    private final SparkContext context;
    private final long intervalMillis;
    private final boolean watches;
    private final Map<String, Long> silentMillis = new ConcurrentHashMap<>();
    private long lastLook = System.nanoTime();

    Heartbeats(SparkContext context) {
        this.context = context;
        SparkConf settings = context.getConf();
        intervalMillis = settings.getTimeAsMs("spark.executor.heartbeatInterval", "10s");
        limitMillis = Math.max(LEAST_MILLIS, MISSED * intervalMillis);
        watches = context.schedulerBackend() instanceof CoarseGrainedSchedulerBackend
            && !settings.contains("spark.network.timeout");
    }

    @Override
    public void onExecutorMetricsUpdate(SparkListenerExecutorMetricsUpdate heartbeat) {
        silentMillis.put(heartbeat.execId(), 0L);
    }

    static List<String> executors(SparkContext context) {
        return Catalyst.list(Catalyst.call(context.schedulerBackend(), "getExecutorIds"));
    }

    /** Returns whether it gave one up. */
    boolean dropSilent() {
        long passed = Math.min(LOOK_MILLIS, TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - lastLook));
        lastLook = System.nanoTime();
        // Without the driver's own heartbeats, it is Spark's queue of events that is behind.
        if (!watches || silentMillis.merge(DRIVER, passed, Long::sum) > intervalMillis + LOOK_MILLIS) {
            return false;
        }
        boolean dropped = false;
        for (String executor : executors(context)) {
            if (silentMillis.merge(executor, passed, Long::sum) > limitMillis) {
                silentMillis.remove(executor);
                drop(executor);
                dropped = true;
            }
        }
        return dropped;
    }

    /** As Spark does at its own limit. */
    private void drop(String executor) {
        String cause = "executor " + executor + " has sent no heartbeat for " + limitMillis / 1000 + " s";
        History.LOG.warn("Training goes on without an executor: {}", cause);
        // The cluster's manager may be out of reach too.
        Thread killer = Background.start("ferrocaffe-kill", () -> context.killAndReplaceExecutor(executor));
        for (int look = 0; look < 20 && killer.isAlive(); look++) {
            Background.pause(LOOK_MILLIS / 10);
        }
        ((CoarseGrainedSchedulerBackend) context.schedulerBackend()).removeExecutor(executor,
            new ExecutorProcessLost(cause, Option.empty(), false));
        Background.pause(LOOK_MILLIS);
    }
}
