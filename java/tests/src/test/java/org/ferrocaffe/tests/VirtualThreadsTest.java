package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.bytedeco.javacpp.caffe.Caffe;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.Layer;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Solver;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Many virtual threads share two carriers, and move between them whenever they sleep. */
class VirtualThreadsTest {
    private static final int THREADS = 40;
    private static final String NOISE = "layer { name: 'noise' type: 'DummyData' top: 'noise' "
        + "dummy_data_param { shape { dim: 8 } data_filler { type: 'gaussian' } } }";

    @TempDir
    Path folder;

    static final class Case {
        public static void main(String[] args) throws Exception {
            ExecutorService threads =
                (ExecutorService) Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
            VirtualThreadsTest.class.getDeclaredMethod(args[0], ExecutorService.class).invoke(null, threads);
        }
    }

    private static ProcessBuilder child(String name) {
        return Child.jvmWithVirtualThreads("-Djdk.virtualThreadScheduler.parallelism=2", "-XX:TieredStopAtLevel=1",
            Case.class.getName(), name);
    }

    @Test
    void eachKeepsItsSeed() throws Exception {
        Child.succeed(child("seeds"));
    }

    @Test
    void eachKeepsItsMode() throws Exception {
        ProcessBuilder command = child("modes");
        Child.succeed(Caffe.CheckDevice(0) ? command : StandIns.stage(command, folder, ""));
    }

    private static float[] noise() {
        try (Net net = Net.parse(NOISE, Phase.TEST, Options.defaults())) {
            net.forward();
            return net.blob("noise").read();
        }
    }

    /** Seeds in one of the ways that there are, and draws twice. */
    private static float[][] draw(int seed) throws InterruptedException {
        if (seed % 3 == 0) {
            Ferrocaffe.setRandomSeed(seed);
        } else if (seed % 3 == 1) {
            Solver.parse(Line.SOLVER + "random_seed: " + seed, Options.defaults()).close();
        } else {
            Net.parse("layer { name: 's' type: 'Seeding' python_param { param_str: '" + seed + "' } }", Phase.TEST,
                Options.defaults()).close();
        }
        Thread.sleep(3);
        float[] first = noise();
        Thread.sleep(3);
        return new float[][] {first, noise()};
    }

    static void seeds(ExecutorService threads) throws Exception {
        Layer.register("Seeding", setup -> {
            Ferrocaffe.setRandomSeed(Long.parseLong(setup.argument()));
            return blobs -> {};
        });
        List<Callable<float[][]>> tasks = new ArrayList<>();
        for (int i = 0; i < THREADS; i++) {
            int seed = i;
            tasks.add(() -> draw(seed));
        }
        List<Future<float[][]>> results = threads.invokeAll(tasks);
        for (int seed = 0; seed < THREADS; seed++) {
            float[][] expected = draw(seed);
            assertFalse(Arrays.equals(expected[0], expected[1]));
            assertArrayEquals(expected, results.get(seed).get(), "seed " + seed);
        }
        float[] seeded = draw(0)[0];
        threads.submit(() -> Ferrocaffe.setRandomSeed(0)).get();
        assertFalse(Arrays.equals(seeded, threads.submit(VirtualThreadsTest::noise).get()), "a seed was inherited");
    }

    static void modes(ExecutorService threads) throws Exception {
        List<Callable<Void>> tasks = new ArrayList<>();
        for (int i = 0; i < THREADS; i++) {
            int mode = i % 2 == 0 ? Caffe.CPU : Caffe.GPU;
            tasks.add(() -> {
                Caffe.set_mode(mode);
                for (int move = 0; move < 5; move++) {
                    Thread.sleep(3);
                    assertEquals(mode, Caffe.mode());
                }
                return null;
            });
        }
        for (Future<Void> result : threads.invokeAll(tasks)) {
            result.get();
        }
        for (int mode : new int[] {Caffe.GPU, Caffe.CPU}) {
            Caffe.set_mode(mode);
            assertEquals(mode, threads.submit(Caffe::mode).get(), "a new thread follows the latest choice");
        }
    }
}
