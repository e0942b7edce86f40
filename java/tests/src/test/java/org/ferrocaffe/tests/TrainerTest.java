package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.ferrocaffe.Blob;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Progress;
import org.ferrocaffe.Solver;
import org.ferrocaffe.TestResult;
import org.ferrocaffe.TrainingListener;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Listeners, cancellation, tests and snapshots of {@code org.ferrocaffe.Solver}. */
class TrainerTest {
    @TempDir
    Path folder;

    private Solver solver(Place place, String settings) {
        String prefix = " snapshot_prefix: '" + folder.resolve("line") + "' ";
        Solver solver = Solver.parse(Line.SOLVER + prefix + settings, place.options());
        solver.net().blob("x").write(Line.X);
        return solver;
    }

    private static TrainingListener afterIteration(Consumer<Progress> action) {
        return new TrainingListener() {
            @Override
            public void afterIteration(Progress progress) {
                action.accept(progress);
            }
        };
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void listenersHearOfEveryIterationAndTest(Place place) {
        List<String> events = new ArrayList<>();
        List<Progress> steps = new ArrayList<>();
        try (Solver solver = solver(place, "max_iter: 2 average_loss: 2 test_interval: 1 test_iter: 3")) {
            solver.testNets().get(0).blob("x").write(Line.X);
            solver.addListener(afterIteration(steps::add));
            solver.addListener(new TrainingListener() {
                @Override
                public void beforeIteration(int iteration) {
                    events.add("before " + iteration);
                }

                @Override
                public void afterTest(TestResult result) {
                    events.add("test " + result.iteration());
                    if (result.iteration() == 1) {
                        assertEquals(Line.SECOND_LOSS, result.output("loss")[0], 1e-6);
                    }
                }
            });
            assertTrue(solver.solve());
            assertEquals(Arrays.asList("test 0", "before 0", "test 1", "before 1", "test 2"), events);
            assertEquals(2, steps.get(1).iteration());
            assertEquals(Line.SECOND_LOSS, steps.get(1).loss(), 1e-6);
            assertEquals((Line.LOSS + Line.SECOND_LOSS) / 2, steps.get(1).smoothedLoss(), 1e-6);
            assertEquals(0.1f, steps.get(1).learningRate());
            assertTrue(Files.exists(folder.resolve("line_iter_2.caffemodel")));

            TestResult result = solver.test(0);
            assertEquals(solver.net().forward(), result.loss(), 1e-6);
            assertFails(IllegalArgumentException.class, () -> result.output("accuracy"), "[loss]");
            assertFails(IllegalArgumentException.class, () -> solver.test(1), "no test net 1");
            solver.cancel();
            assertThrows(CancellationException.class, () -> solver.test(0));
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void anotherThreadCancelsAndTrainingGoesOnLater(Place place) throws Exception {
        try (Solver solver = solver(place, "max_iter: 2000000000")) {
            CountDownLatch started = new CountDownLatch(3);
            solver.addListener(afterIteration(progress -> started.countDown()));
            FutureTask<Boolean> run = new FutureTask<>(solver::solve);
            new Thread(run).start();
            assertTrue(started.await(2, TimeUnit.MINUTES));
            solver.cancel();
            assertFalse(run.get(2, TimeUnit.MINUTES));
            int done = solver.iteration();
            assertTrue(Files.exists(folder.resolve("line_iter_" + done + ".solverstate")));
            solver.step(2);
            assertEquals(done + 2, solver.iteration());
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void aNetsGradientsAddUpUntilTheyAreCleared(Place place) {
        try (Net net = Line.net(place.options())) {
            assertEquals(Arrays.asList("in", "scores", "loss"), net.layerNames());
            assertFails(IllegalArgumentException.class, () -> net.parameters("score"), "'score'", "scores");
            Blob weights = net.parameters("scores").get(0);
            net.forwardBackward();
            net.forwardBackward();
            assertArrayEquals(new float[] {-1, -2, 1, 2}, weights.readGradient(), 1e-6f);
            net.clearGradients();
            net.forwardBackward();
            assertArrayEquals(Line.GRADIENT, weights.readGradient(), 1e-6f);
        }
    }

    @Test
    void aSeedDecidesTheFirstWeights() {
        String definition = Line.NET.replace("bias_term: false", "weight_filler { type: 'gaussian' }");
        List<byte[]> weights = new ArrayList<>();
        for (long seed : new long[] {5, 6, 5}) {
            Ferrocaffe.setRandomSeed(seed);
            try (Net net = Net.parse(definition, Phase.TRAIN, Options.defaults())) {
                weights.add(net.weightsAsBytes());
            }
        }
        assertFalse(Arrays.equals(weights.get(0), weights.get(1)));
        assertArrayEquals(weights.get(0), weights.get(2));
    }

    @Test
    void anEarlyCancellationOrAnInterruptStopsOneRun() {
        try (Solver solver = solver(Place.CPU, "")) {
            solver.cancel();
            solver.step(1);
            assertEquals(0, solver.iteration());
            TrainingListener interrupter = afterIteration(progress -> Thread.currentThread().interrupt());
            solver.addListener(interrupter);
            solver.step(5);
            assertTrue(Thread.interrupted());
            solver.removeListener(interrupter);
            solver.step(2);
            assertEquals(3, solver.iteration());
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void aRequestedSnapshotResumesToTheSameWeights(Place place) {
        try (Solver solver = solver(place, ""); Solver resumed = solver(place, "")) {
            solver.addListener(afterIteration(progress -> {
                if (progress.iteration() == 2) {
                    solver.requestSnapshot();
                }
            }));
            solver.step(5);
            resumed.restore(folder.resolve("line_iter_2.solverstate"));
            resumed.step(3);
            assertArrayEquals(solver.net().parameters("scores").get(0).read(),
                resumed.net().parameters("scores").get(0).read(), 1e-6f);
            assertEquals(folder.resolve("line_iter_5.solverstate"), resumed.snapshot());
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void aListenersExceptionArrivesIntactAndTheSolverGoesOn(Place place) {
        try (Solver solver = solver(place, "display: 1")) {
            RuntimeException thrown = new ArithmeticException("the listener's own");
            TrainingListener listener = afterIteration(progress -> {
                throw thrown;
            });
            solver.addListener(listener);
            assertSame(thrown, assertThrows(ArithmeticException.class, () -> solver.step(3)));
            assertArrayEquals(Line.WEIGHTS_AFTER_ONE_STEP, solver.net().parameters("scores").get(0).read(), 1e-6f);
            solver.removeListener(listener);
            assertEquals(Line.SECOND_LOSS, solver.step(1), 1e-6);
        }
    }
}
