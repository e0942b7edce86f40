package org.ferrocaffe.spark;

import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.List;
import java.util.UUID;
import org.apache.spark.ml.param.Param;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.internal.DefinitionOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.Services;

/** An estimator's definitions, read and checked against the columns on the driver, before any task starts. */
final class Recipe {
    final byte[] trainingNet;
    final Feed trainingFeed;
    final long parameterBytes;
    final byte[] testNet;
    /** Null if there is no validation. */
    final Feed validationFeed;
    final boolean testsAnyBatch;
    final byte[] scoringNet;
    final CaffeEstimator scoringParams;
    final StructType scoredSchema;
    final HadoopFiles files;

    private final DefinitionOps definitions = DefinitionOps.get();
    private final byte[] solver;
    private final CaffeEstimator trainingParams;

    Recipe(CaffeEstimator params, StructType training, StructType validation, HadoopFiles files) {
        this.files = files;
        String path = params.getSolver();
        if (path.isEmpty()) {
            throw new IllegalArgumentException("the estimator has no solver; call setSolver");
        }
        solver = override(definitions.parseSolver(files.read(path), path),
            field("max_iter", params, params.maxIter()) + field("base_lr", params, params.learningRate())
            + field("weight_decay", params, params.weightDecay()) + field("momentum", params, params.momentum()));

        byte[] net = params.getNet().isEmpty() ? solversNet("train_net") : readNet(params.getNet());
        if (net.length == 0) {
            throw new DefinitionException(path + " names no net that has layers; call setNet");
        }
        FedNet trained = new FedNet(net, solver, false, params, training, files);
        trainingNet = trained.definition;
        trainingParams = trained.params;
        Outline outline = new Outline(trainingNet);
        Scoring.checkInputNames(params, outline.inputs.keySet());
        trainingFeed = new Feed(outline, training, trained.params);
        parameterBytes = outline.parameterBytes;

        byte[] ownTestNet = params.getNet().isEmpty() ? solversNet("test_net") : new byte[0];
        FedNet tested = new FedNet(ownTestNet.length > 0 ? ownTestNet : net, solver, true, params,
            validation == null ? training : validation, files);
        testNet = tested.definition;
        outline = validation == null ? null : new Outline(testNet);
        validationFeed = outline == null ? null : new Feed(outline, validation, tested.params);
        testsAnyBatch = outline != null && outline.takesAnyBatch();

        scoringNet = params.getDeployNet().isEmpty() ? testNet : CaffeModel.testPhase(readNet(params.getDeployNet()));
        List<String> inputs = Outline.inputNames(Outline.sized(scoringNet, params));
        scoringParams = (tested.hadDataLayer ? tested : trained).params.setInputCols(
            Arrays.stream(params.getInputCols()).filter(entry -> inputs.contains(entry.split("=")[0]))
                .toArray(String[]::new));
        scoredSchema = Scoring.extend(training, Scoring.all(scoringNet, training, scoringParams));
    }

    /** The solver's field as a parameter sets it, or nothing. */
    private static String field(String name, CaffeEstimator params, Param<Object> param) {
        return params.isSet(param) ? name + ": " + params.getOrDefault(param) + " " : "";
    }

    /** Of two values of one field on the wire, the later counts. */
    private static byte[] override(byte[] solver, String fields) {
        byte[] more = Engine.get().parseText(Engine.SOLVER, fields.getBytes(StandardCharsets.UTF_8));
        byte[] both = Arrays.copyOf(solver, solver.length + more.length);
        System.arraycopy(more, 0, both, solver.length, more.length);
        return both;
    }

    private byte[] solversNet(String field) {
        return text(field).isEmpty() ? definitions.inlineNet(solver, "test_net".equals(field)) : readNet(text(field));
    }

    private byte[] readNet(String path) {
        return Services.get().parseNet(files.read(path), path);
    }

    String text(String field) {
        return definitions.setting(solver, field);
    }

    int number(String field) {
        return Integer.parseInt(text(field));
    }

    boolean flag(String field) {
        return Boolean.parseBoolean(text(field));
    }

    /**
     * What decides the course of training, but for the rows and the first weights. Where it runs does not, nor where it
     * ends, unless the learning rate depends on that.
     */
    String identity() {
        byte[] course = override(solver, ("poly".equals(text("lr_policy")) ? "" : "max_iter: 0 ")
            + "solver_mode: CPU device_id: 0 snapshot_after_train: true test_initialization: true");
        CaffeEstimator params = trainingParams;
        return Arrays.deepToString(new Object[] {
            UUID.nameUUIDFromBytes(definitions.workerSolver(course, trainingNet, "")), params.getMode(),
            params.isSet(params.numWorkers()) ? params.getNumWorkers() : 0, params.getSyncInterval(),
            params.getShuffle(), params.getMirror(), Images.settings(params), params.getPrecision()});
    }

    /** The driver's solver, whose fillers make the first weights. */
    byte[] driverSolver(String snapshotPrefix) {
        return definitions.workerSolver(solver, trainingNet, snapshotPrefix);
    }

    byte[] workerSolver() {
        return definitions.workerSolver(solver, Services.get().withoutFillers(trainingNet), "");
    }
}
