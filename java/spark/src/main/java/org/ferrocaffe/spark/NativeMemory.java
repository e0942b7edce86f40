package org.ferrocaffe.spark;

import org.apache.spark.SparkConf;
import org.apache.spark.SparkContext;
import org.ferrocaffe.FerrocaffeException;
import org.ferrocaffe.internal.DefinitionOps;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** What nets take outside the heap. YARN and Kubernetes kill a JVM whose {@code memoryOverhead} does not cover it. */
final class NativeMemory {
    private static final Logger LOG = LoggerFactory.getLogger(NativeMemory.class);
    /** Spark's, in MiB, which is meant for the JVM itself. */
    private static final long LEAST_OVERHEAD = 384;
    /** The weights, and their packed form or the file that they are read from. */
    private static final int SCORING_COPIES = 2;
    /** Beside the state: the gradients, the packed weights, and those from before the update. */
    private static final int TRAINING_COPIES = 3;

    private NativeMemory() {}

    /** In bytes, for an executor that runs so many tasks at once. */
    static long ofScoring(Scoring pass, int tasks) {
        byte[] stated = pass.outline.definition;
        byte[] net =
            pass.outline.takesAnyBatch() ? DefinitionOps.get().withBatchSize(stated, pass.batchSize()) : stated;
        return SCORING_COPIES * pass.outline.parameterBytes + tasks * workingBytes(net);
    }

    /** In bytes, for one task. */
    static long ofTraining(Recipe recipe, long stateBytes) {
        return stateBytes + TRAINING_COPIES * recipe.parameterBytes + workingBytes(recipe.trainingNet)
            + (recipe.validationFeed == null ? 0 : workingBytes(recipe.testNet));
    }

    private static long workingBytes(byte[] net) {
        try {
            return DefinitionOps.get().workingBytes(net);
        } catch (FerrocaffeException e) {
            // A layer may refuse the zeros that planning gives it, and real rows be fine.
            LOG.info("The memory between the layers is not counted: {}", e.getMessage());
            return 0;
        }
    }

    static int tasksPerExecutor(SparkContext context) {
        return context.isLocal() ? new Slots(context, 1).count()
            : context.resourceProfileManager().defaultResourceProfile().maxTasksPerExecutor(context.getConf());
    }

    /** The role is "executor" or "driver". */
    static void report(SparkContext context, String work, String role, long bytes) {
        long needed = (bytes >> 20) + 1;
        String setting = "spark." + role + ".memoryOverhead";
        LOG.info("{} on the CPU takes about {} MiB outside the heap of the {}, which {} must cover", work, needed, role,
            setting);
        long advised = advice(context.getConf(), role, needed);
        if (advised > 0) {
            LOG.warn("{} takes about {} MiB outside the heap, for which the {} may be killed. Set {}={}m", work, needed,
                role, setting, advised);
        }
    }

    /** The overhead to ask for, or 0 if the present one will do or nothing enforces it. All are in MiB. */
    static long advice(SparkConf settings, String role, long needed) {
        String prefix = "spark." + role;
        boolean isLimited = settings.get("spark.master", "").matches("yarn|k8s:.*")
            && ("executor".equals(role) || "cluster".equals(settings.get("spark.submit.deployMode", "")));
        double share = settings.getDouble(prefix + ".memoryOverheadFactor", 0.1);
        long usual = Math.max(LEAST_OVERHEAD, (long) (share * settings.getSizeAsMb(prefix + ".memory", "1g")));
        long allowed = settings.getSizeAsMb(prefix + ".memoryOverhead", usual + "m");
        // The JVM leaves some of its share free.
        return isLimited && needed > allowed - LEAST_OVERHEAD * 3 / 4 ? usual + needed : 0;
    }
}
