package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.nio.file.Path;
import java.util.Arrays;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatBlobVector;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatSGDSolver;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Solver;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class SolverTest {
    @TempDir
    Path folder;

    /** Trains as SparkNet does, through the protected method. */
    private static final class ManualSolver extends FloatSGDSolver {
        ManualSolver(SolverParameter param) {
            super(param);
        }

        void update() {
            ApplyUpdate();
        }
    }

    @Test
    void aStepAppliesTheGradient() {
        try (FloatSGDSolver solver = new FloatSGDSolver(Line.parse(Line.SOLVER, new SolverParameter()))) {
            FloatPointer weights = Line.feed(solver.net()).params().get(0).cpu_data();
            solver.Step(1);
            assertEquals(1, solver.iter());
            assertArrayEquals(Line.WEIGHTS_AFTER_ONE_STEP, Checks.read(weights), 1e-7f);
        }
    }

    @Test
    void applyUpdateAloneLeavesTheUpdateInTheDiffAndDoesNotCount() {
        try (ManualSolver solver = new ManualSolver(Line.parse(Line.SOLVER, new SolverParameter()))) {
            FloatBlob weights = solver.net().params().get(0);
            assertEquals(Line.LOSS, Line.feed(solver.net()).ForwardBackward(new FloatBlobVector()), 1e-6);
            assertArrayEquals(Line.GRADIENT, Checks.read(weights.cpu_diff()), 1e-7f);
            solver.update();
            assertArrayEquals(Line.WEIGHTS_AFTER_ONE_STEP, Checks.read(weights.cpu_data()), 1e-7f);
            assertEquals(-Line.WEIGHTS_AFTER_ONE_STEP[1], weights.cpu_diff().get(1), 1e-7f);
            assertEquals(0, solver.iter());
        }
    }

    @Test
    void aSnapshotResumesWithItsMomentum() {
        String definition = Line.SOLVER + "snapshot_prefix: '" + folder.resolve("line") + "'";
        try (Solver first = Solver.parse(definition, Options.defaults());
                Solver resumed = Solver.parse(definition, Options.defaults())) {
            first.net().blob("x").write(Line.X);
            assertEquals(Line.LOSS, first.step(1), 1e-6);
            first.snapshot();
            resumed.restore(folder.resolve("line_iter_1.solverstate"));
            resumed.net().blob("x").write(Line.X);
            assertEquals(Line.SECOND_LOSS, resumed.step(1), 1e-6);
            assertEquals(first.step(2), resumed.step(1), 1e-6);
            assertEquals(3, resumed.iteration());
        }
    }

    @Test
    void weightsTravelByFileByMessageAndBySharing() {
        Path file = folder.resolve("line.caffemodel");
        try (Solver solver = Solver.parse(Line.SOLVER, Options.defaults());
                Net shared = Line.net(Options.defaults()); Net loaded = Line.net(Options.defaults())) {
            shared.shareWeightsWith(solver.net());
            solver.net().blob("x").write(Line.X);
            solver.step(1);
            solver.net().saveWeights(file);
            loaded.loadWeights(file);
            assertEquals(Line.SECOND_LOSS, shared.forward(), 1e-6);
            assertEquals(Line.SECOND_LOSS, loaded.forward(), 1e-6);
            assertEquals(Arrays.asList("x", "label"), loaded.inputNames());
            assertEquals(Arrays.asList("loss"), loaded.outputNames());
        }

        NetParameter weights = new NetParameter();
        caffe.ReadNetParamsFromBinaryFileOrDie(file.toString(), weights);
        FloatNet net = Line.floatNet();
        net.CopyTrainedLayersFrom(weights);
        float[] loss = new float[1];
        FloatBlobVector outputs = net.Forward(new FloatBlobVector(), loss);
        assertEquals(Line.SECOND_LOSS, loss[0], 1e-6);
        assertEquals(loss[0], outputs.get(0).cpu_data().get(0), 1e-6);
        assertEquals(0, outputs.get(0).num_axes());
        assertEquals("InnerProduct", net.layers().get(1).type().getString());
        assertEquals(2, net.layer_by_name("scores").layer_param().inner_product_param().num_output());
    }
}
