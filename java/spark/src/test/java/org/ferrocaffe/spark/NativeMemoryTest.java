package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import org.apache.spark.SparkConf;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.Services;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class NativeMemoryTest {
    @Test
    void theEstimateCoversWhatASolverHolds(@TempDir Path folder) throws IOException {
        Path net = Files.copy(Paths.get("bench/nets/cifar10_quick.prototxt"), folder.resolve("net.prototxt"));
        Recipe recipe = new Recipe(Line.estimator(folder, "").setNet(net.toString()).setBatchSize(256),
            StructType.fromDDL("data binary, label int"), null, HadoopFiles.onDriver());
        try (Replica replica = new Replica(recipe.workerSolver(), NativeOptions.CPU)) {
            replica.solver.step(2);
            long estimate = NativeMemory.ofTraining(recipe, replica.length() * Float.BYTES);
            // Other tests' garbage may be freed at any time, so only the moment of closing is measured.
            long held = Services.get().liveHostBytes();
            replica.solver.close();
            held -= Services.get().liveHostBytes();
            assertTrue(estimate > 0.8 * held && estimate < 2 * held, estimate + " for " + held);
        }
    }

    @Test
    void onlyAContainerThatIsTooSmallGetsAdvice() {
        SparkConf settings = new SparkConf(false).setMaster("yarn").set("spark.executor.memory", "8g");
        assertEquals(0, NativeMemory.advice(settings, "executor", 100));
        assertEquals(819 + 2000, NativeMemory.advice(settings, "executor", 2000));
        assertEquals(0, NativeMemory.advice(settings, "driver", 2000));
        settings.set("spark.submit.deployMode", "cluster");
        assertEquals(384 + 2000, NativeMemory.advice(settings, "driver", 2000));
        assertEquals(0, NativeMemory.advice(settings.set("spark.executor.memoryOverhead", "2819"), "executor", 2000));
        assertEquals(0, NativeMemory.advice(settings.setMaster("local"), "executor", 9000));
    }
}
