package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.File;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Tensor;
import org.junit.jupiter.api.Test;

/** Eight predictors in one JVM share one pool of threads, and one packed copy of the filters. */
class PoolTest {
    @Test
    void theSettingBoundsThePool() throws Exception {
        assertEquals("2 workers", workers(Child.jvm("-Dferrocaffe.threads=3", Crowd.class.getName())));
    }

    @Test
    void aProcessThatMayUseOneCoreStartsNoWorker() throws Exception {
        assumeTrue(new File("/usr/bin/taskset").canExecute(), "taskset is absent");
        String status = new String(Files.readAllBytes(Paths.get("/proc/self/status")), StandardCharsets.UTF_8);
        Matcher core = Pattern.compile("Cpus_allowed_list:\\s*(\\d+)").matcher(status);
        assumeTrue(core.find(), "the system does not tell the allowed cores");
        ProcessBuilder command = Child.jvm(Crowd.class.getName());
        command.command().addAll(0, Arrays.asList("/usr/bin/taskset", "--cpu-list", core.group(1)));
        command.environment().keySet().removeAll(Arrays.asList("FERROCAFFE_THREADS", "OMP_NUM_THREADS"));
        assertEquals("0 workers", workers(command));
    }

    private static String workers(ProcessBuilder command) throws Exception {
        return Child.succeed(command).out.trim();
    }

    /** Alone in its JVM, so that no other test's threads and nets are counted. */
    static final class Crowd {
        private static final int CHANNELS = 1024;
        private static final int PIXELS = 20 * 20;
        private static final String DEFINITION = "input: 'x' input_shape { dim: 1 dim: 1024 dim: 20 dim: 20 }"
            + "layer { name: 'wide' type: 'Convolution' bottom: 'x' top: 'y'"
            + "  convolution_param { num_output: 1024 kernel_size: 1 weight_filler { type: 'xavier' } } }";

        public static void main(String[] args) throws Exception {
            byte[] weights;
            try (Net net = Net.parse(DEFINITION, Phase.TEST, Options.defaults())) {
                weights = net.weightsAsBytes();
            }
            float[] values = new float[CHANNELS * PIXELS];
            for (int i = 0; i < values.length; i++) {
                values[i] = i % 7;
            }
            Tensor input = Tensor.of(values, 1, CHANNELS, 20, 20);
            ExecutorService threads = Executors.newFixedThreadPool(8);
            try (Model model = Model.load(DEFINITION.getBytes(StandardCharsets.UTF_8), weights, Options.defaults())) {
                long withNone = Ferrocaffe.liveHostBytes();
                List<Predictor> predictors = new ArrayList<>(Arrays.asList(model.newPredictor()));
                float[] expected = predictors.get(0).predict(input).toArray();
                long withOne = Ferrocaffe.liveHostBytes();
                List<Callable<float[]>> calls = new ArrayList<>();
                for (int i = 0; i < 8; i++) {
                    Predictor predictor = model.newPredictor();
                    predictors.add(predictor);
                    calls.add(() -> predictor.predict(input).toArray());
                }
                for (Future<float[]> result : threads.invokeAll(calls)) {
                    assertArrayEquals(expected, result.get());
                }
                long each = (Ferrocaffe.liveHostBytes() - withOne) / calls.size();
                long packed = (long) CHANNELS * CHANNELS * Float.BYTES;
                assertTrue(each <= withOne - withNone - packed, each + " bytes each, after " + (withOne - withNone));
                System.out.println(countWorkers() + " workers");
                predictors.forEach(Predictor::close);
            } finally {
                threads.shutdown();
            }
        }

        /** The JVM's own threads may end while they are counted. */
        private static long countWorkers() {
            return Arrays.stream(new File("/proc/self/task").listFiles()).filter(task -> {
                try {
                    return Files.readAllLines(task.toPath().resolve("comm")).get(0).matches("ferrocaffe-\\d+");
                } catch (IOException ended) {
                    return false;
                }
            }).count();
        }
    }
}
