package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.read;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.stream.Stream;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatAdamSolver;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatMemoryDataLayer;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatRMSPropSolver;
import org.bytedeco.javacpp.caffe.FloatSGDSolver;
import org.bytedeco.javacpp.caffe.FloatSolver;
import org.bytedeco.javacpp.caffe.FloatSolverRegistry;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.ferrocaffe.DefinitionException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class JavaCppSolversTest extends OnBestDevice {
    private static SolverParameter param() {
        return Line.parse(Line.SOLVER, new SolverParameter());
    }

    private static float[] weights(FloatSolver solver) {
        return read(solver.net().params().get(0).cpu_data());
    }

    private static float firstStep(FloatSolver solver) {
        Line.feed(solver.net());
        solver.Step(1);
        return weights(solver)[0];
    }

    /** The first weight's gradient is -0.5, and the rate is 0.1. */
    @ParameterizedTest
    @CsvSource({
        "SGD, 0.5, 0.05", "Nesterov, 0.5, 0.075", "AdaGrad, 0, 0.1", "RMSProp, 0, 1", "Adam, 0.5, 0.1",
        "AdaDelta, 0.5, 1.41421e-5",
    })
    void theClassOrTheRegistryChoosesTheAlgorithm(String type, float momentum, float expected) throws Exception {
        SolverParameter param = param();
        param.set_momentum(momentum);
        FloatSGDSolver solver = Class.forName(caffe.class.getName() + "$Float" + type + "Solver")
            .asSubclass(FloatSGDSolver.class).getConstructor(SolverParameter.class).newInstance(param);
        assertEquals(expected, firstStep(solver), expected * 1e-4);
        assertEquals(type, solver.type().getString());
        assertEquals(type.matches("Adam|AdaDelta") ? 2 : 1, solver.history().size());
        assertFalse(param.has_type());

        param.set_type(type);
        assertEquals(expected, firstStep(FloatSolverRegistry.CreateSolver(param)), expected * 1e-4);
        assertTrue(Stream.of(FloatSolverRegistry.SolverTypeList().get()).anyMatch(n -> type.equals(n.getString())));
    }

    @Test
    void downcastsAreChecked() {
        FloatSolver solver = FloatSolverRegistry.CreateSolver(param());
        firstStep(solver);
        assertEquals(-0.05, new FloatSGDSolver(solver).history().get(0).cpu_data().get(0), 1e-7);
        assertFails(ClassCastException.class, () -> new FloatAdamSolver(solver), "SGD", "Adam");
    }

    @Test
    void paramIsLiveAndABadValueCanBeCorrected() {
        FloatSolver solver = new FloatSGDSolver(param());
        firstStep(solver);
        solver.param().set_base_lr(0);
        solver.param().set_momentum(0.2f);
        assertEquals(0.05 + 0.2 * 0.05, firstStep(solver), 1e-7);
        solver.param().set_iter_size(0);
        assertFails(DefinitionException.class, () -> solver.Step(1), "iter_size");
        solver.param().clear_iter_size();
        solver.param().set_max_iter(5);
        solver.param().set_snapshot_after_train(false);
        solver.Solve();
        assertEquals(5, solver.iter());
    }

    @Test
    void stepCallsTheCallbacksAndThenAnOverriddenUpdate() {
        List<String> events = new ArrayList<>();
        FloatSolver solver = new FloatSGDSolver(param()) {
            @Override
            protected void ApplyUpdate() {
                events.add("update " + iter());
                net().params().get(0).scale_diff(2);
                super.ApplyUpdate();
            }
        };
        FloatBlob weights = solver.net().params().get(0);
        solver.add_callback(new FloatSolver.Callback() {
            @Override
            protected void on_start() {
                Line.feed(solver.net());
                events.add("start " + weights.asum_diff());
            }

            @Override
            protected void on_gradients_ready() {
                events.add("gradients " + Math.round(weights.asum_diff()));
            }
        });
        new FloatSolver(solver).Step(1);
        assertEquals(Arrays.asList("start 0.0", "gradients 3", "update 0"), events);
        assertArrayEquals(new float[] {0.1f, 0.2f, -0.1f, -0.2f}, weights(solver), 1e-6f);
        assertEquals(1, solver.iter());
    }

    @Test
    void whatAnUpdateThrowsReachesTheCallerAndTheSolverGoesOn() {
        List<RuntimeException> failures = new ArrayList<>(Collections.singleton(new ArithmeticException()));
        RuntimeException failure = failures.get(0);
        FloatSolver solver = new FloatSGDSolver(param()) {
            @Override
            protected void ApplyUpdate() {
                if (!failures.isEmpty()) {
                    throw failures.remove(0);
                }
                super.ApplyUpdate();
            }
        };
        assertSame(failure, assertThrows(ArithmeticException.class, () -> solver.Step(3)));
        assertEquals(0, solver.iter());
        assertEquals(0.05, firstStep(solver), 1e-7);
    }

    /** Sets neither a prefix nor max_iter. */
    static final class SnapshotAndRestore {
        public static void main(String[] args) {
            FloatSolver first = new FloatSGDSolver(param());
            firstStep(first);
            first.Snapshot();
            FloatSolver second = new FloatSGDSolver(param());
            second.Restore("_iter_1.solverstate");
            assertEquals(1, second.iter());
            assertArrayEquals(Line.WEIGHTS_AFTER_ONE_STEP, weights(second), 1e-6f);
        }
    }

    @Test
    void withoutAPrefixSnapshotsGoToTheWorkingDirectory(@TempDir Path folder) throws Exception {
        Child.succeed(Child.jvm(SnapshotAndRestore.class.getName()).directory(folder.toFile()));
        assertTrue(folder.resolve("_iter_1.caffemodel").toFile().isFile());
    }

    @Test
    void theRankAndCountBelongToTheThread() throws Exception {
        assertEquals("2 1 false", Checks.onNewThread(0, () -> {
            Caffe.set_solver_count(2);
            Caffe.set_solver_rank(1);
            return Caffe.solver_count() + " " + Caffe.solver_rank() + " " + Caffe.root_solver();
        }));
        assertTrue(Caffe.root_solver() && Caffe.solver_count() == 1);
    }

    @Test
    void weightsTravelThroughHdf5(@TempDir Path folder) {
        FloatSolver solver = new FloatSGDSolver(param());
        firstStep(solver);
        String file = folder.resolve("weights.h5").toString();
        solver.net().ToHDF5(file);
        FloatNet net = Line.floatNet();
        net.CopyTrainedLayersFromHDF5(file);
        float[] loss = new float[1];
        net.ForwardPrefilled(loss);
        assertEquals(Line.SECOND_LOSS, loss[0], 1e-6);
    }

    /** As deep Q-learning does: several layers are reset from moving positions before each step. */
    @Test
    void rmsPropLearnsFromMemoryData() {
        String size = " memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 } }";
        FloatSolver solver = new FloatRMSPropSolver(Line.parse("base_lr: 0.1 lr_policy: 'fixed' rms_decay: 0.75 "
            + "net_param { layer { name: 'x' type: 'MemoryData' top: 'x' top: 'unused_x'" + size
            + "layer { name: 'y' type: 'MemoryData' top: 'y' top: 'unused_y'" + size
            + "layer { name: 'q' type: 'InnerProduct' bottom: 'x' top: 'q'"
            + "  inner_product_param { num_output: 1 bias_term: false } }"
            + "layer { name: 'loss' type: 'EuclideanLoss' bottom: 'q' bottom: 'y' top: 'loss' } }",
            new SolverParameter()));
        FloatPointer memory = new FloatPointer(1f, 3f, 2f, 6f);
        FloatPointer unused = new FloatPointer(0f, 0f);
        double weight = 0;
        double meanSquare = 0;
        for (int step = 0; step < 6; step++) {
            int x = 1 + step % 2;
            new FloatMemoryDataLayer(solver.net().layer_by_name("x")).Reset(memory.position(2 * x - 2), unused, 1);
            new FloatMemoryDataLayer(solver.net().layer_by_name("y")).Reset(memory.position(2 * x - 1), unused, 1);
            solver.Step(1);
            double gradient = (weight - 3) * x * x;
            meanSquare = 0.75 * meanSquare + 0.25 * gradient * gradient;
            weight -= 0.1 * gradient / Math.sqrt(meanSquare);
            assertEquals(weight, solver.net().params().get(0).data_at(0, 0, 0, 0), 1e-5);
        }
    }
}
