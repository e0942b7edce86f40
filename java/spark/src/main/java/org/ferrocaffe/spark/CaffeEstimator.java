package org.ferrocaffe.spark;

import java.io.IOException;
import org.apache.spark.ml.Estimator;
import org.apache.spark.ml.param.BooleanParam;
import org.apache.spark.ml.param.DoubleParam;
import org.apache.spark.ml.param.IntParam;
import org.apache.spark.ml.param.Param;
import org.apache.spark.ml.param.ParamMap;
import org.apache.spark.ml.util.DefaultParamsReader;
import org.apache.spark.ml.util.DefaultParamsWritable;
import org.apache.spark.ml.util.DefaultParamsWriter;
import org.apache.spark.ml.util.Identifiable$;
import org.apache.spark.ml.util.MLReader;
import org.apache.spark.ml.util.MLWriter;
import org.apache.spark.sql.Column;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.functions;
import org.apache.spark.sql.types.StructType;

/**
 * Trains a net on a DataFrame, across executors, as a Caffe solver says.
 *
 * <pre>{@code
 * CaffeModel model = new CaffeEstimator().setSolver("solver.prototxt").setNumWorkers(8).setMode("allreduce")
 *     .setSnapshotPrefix("hdfs:/runs/resnet").fit(training, validation);
 * }</pre>
 *
 * <p>Each input reads the column of its name. Each worker takes batches of {@code batchSize}, or else of the net's
 * size, so together they have that many times the batch. All paths are Hadoop paths, which only the driver opens.
 */
public final class CaffeEstimator extends Estimator<CaffeModel>
    implements CaffeParams<CaffeEstimator>, DefaultParamsWritable {
    private static final long serialVersionUID = 1;

    private final String uid;

    /** Makes an estimator, which still needs a solver. */
    public CaffeEstimator() {
        this(Identifiable$.MODULE$.randomUID("caffe"));
    }

    /** Makes an estimator with this id. */
    public CaffeEstimator(String uid) {
        this.uid = uid;
        Settings.setSharedDefaults(this);
        setDefault(predictionCol(), "prediction");
        setDefault(solver(), "");
        setDefault(net(), "");
        setDefault(deployNet(), "");
        setDefault(weights(), "");
        setDefault(mode(), "average");
        setDefault(syncInterval(), 50);
        setDefault(shuffle(), true);
        setDefault(mirror(), false);
        setDefault(validationIndicatorCol(), "");
        setDefault(snapshotPrefix(), "");
        setDefault(resumeFrom(), "");
        setDefault(timeout(), 300);
        setDefault(slotTimeout(), 45);
    }

    /** Returns a reader of what {@link #write()} saved. */
    public static MLReader<CaffeEstimator> read() {
        return new DefaultParamsReader<>();
    }

    /** Loads what {@link #write()} saved. */
    public static CaffeEstimator load(String path) {
        return read().load(path);
    }

    @Override
    public MLWriter write() {
        return new DefaultParamsWriter(this);
    }

    @Override
    public void save(String path) throws IOException {
        write().save(path);
    }

    @Override
    public String uid() {
        return uid;
    }

    @Override
    public CaffeEstimator copy(ParamMap extra) {
        return defaultCopy(extra);
    }

    @Override
    public StructType transformSchema(StructType schema) {
        StructType validation = getValidationIndicatorCol().isEmpty() ? null : schema;
        return new Recipe(this, schema, validation, HadoopFiles.onDriver()).scoredSchema;
    }

    /** Trains, and validates on the rows that {@link #validationIndicatorCol()} marks, if it is set. */
    @Override
    public CaffeModel fit(Dataset<?> dataset) {
        Dataset<Row> rows = dataset.toDF();
        if (getValidationIndicatorCol().isEmpty()) {
            return train(rows, null);
        }
        Column validates = rows.col(getValidationIndicatorCol()).eqNullSafe(true);
        return train(rows.filter(functions.not(validates)), rows.filter(validates));
    }

    /** Trains on one DataFrame, and validates on all of the other every {@code test_interval} and at the end. */
    public CaffeModel fit(Dataset<?> training, Dataset<?> validation) {
        return train(training.toDF(), validation.toDF());
    }

    private CaffeModel train(Dataset<Row> training, Dataset<Row> validation) {
        Recipe recipe = new Recipe(this, training.schema(), validation == null ? null : validation.schema(),
            HadoopFiles.of(training.sparkSession()));
        try (Run run = new Run(this, recipe, training.sparkSession())) {
            run.train(training, validation);
            CaffeModel model = new CaffeModel(uid, recipe.scoringNet, new Weights(run.weights()), run.history());
            return recipe.scoringParams.copyValues(model, new ParamMap()).setParent(this);
        }
    }

    /** The solver's prototxt. Its {@code solver_mode} and {@code test_iter} are ignored. */
    public Param<String> solver() {
        return new Param<>(uid, "solver", "the path of the solver's prototxt");
    }

    /** The net's prototxt, for both phases. By default the nets that the solver names or holds. */
    public Param<String> net() {
        return new Param<>(uid, "net", "the path of the net's prototxt, in place of the solver's");
    }

    /** The prototxt with which the model scores. By default the net in its TEST phase. */
    public Param<String> deployNet() {
        return new Param<>(uid, "deployNet", "the path of the prototxt with which the model scores");
    }

    /** Caffemodels to start from, separated by commas. By default the solver's {@code weights}. */
    public Param<String> weights() {
        return new Param<>(uid, "weights", "the paths of caffemodels to fine-tune, separated by commas");
    }

    /** {@code average}, the default, averages weights after local steps; {@code allreduce} gradients at every step. */
    public Param<String> mode() {
        return Settings.choice(this, "mode", "how workers stay together", "average", "allreduce");
    }

    /** The number of workers. If it is not set, as many as the cluster has slots for tasks. */
    public IntParam numWorkers() {
        return Settings.positive(this, "numWorkers", "the number of workers; if not set, one for each slot");
    }

    /** The steps between two averages in {@code average} mode; 50 by default. */
    public IntParam syncInterval() {
        return Settings.positive(this, "syncInterval", "the local steps between two averages");
    }

    /** If it is set, it replaces the solver's {@code max_iter}. */
    public IntParam maxIter() {
        return Settings.positive(this, "maxIter", "the last iteration, in place of the solver's max_iter");
    }

    /** If it is set, it replaces the solver's {@code base_lr}. */
    public DoubleParam learningRate() {
        return Settings.notNegative(this, "learningRate", "the first learning rate, in place of the solver's base_lr");
    }

    /** If it is set, it replaces the solver's {@code weight_decay}. */
    public DoubleParam weightDecay() {
        return Settings.notNegative(this, "weightDecay", "the weight decay, in place of the solver's");
    }

    /** If it is set, it replaces the solver's {@code momentum}. */
    public DoubleParam momentum() {
        return Settings.notNegative(this, "momentum", "the momentum, in place of the solver's");
    }

    /** Whether each worker goes through its rows in a new order every time, as it does by default. */
    public BooleanParam shuffle() {
        return new BooleanParam(this, "shuffle", "whether rows come in a new order in each epoch");
    }

    /** Whether training mirrors half of the images. Their crops are random in any case. */
    public BooleanParam mirror() {
        return new BooleanParam(this, "mirror", "whether training mirrors images at random");
    }

    /** A boolean column that is true for the rows to validate on instead of training on. */
    public Param<String> validationIndicatorCol() {
        return new Param<>(uid, "validationIndicatorCol", "a boolean column that marks the rows for validation");
    }

    /** Snapshots are {@code PREFIX_iter_N.caffemodel} and {@code .solverstate}. By default the solver's prefix. */
    public Param<String> snapshotPrefix() {
        return new Param<>(uid, "snapshotPrefix", "the start of the snapshots' paths, in place of the solver's");
    }

    /** A solverstate to resume from; or a prefix, for the latest snapshot there that this same fit has written. */
    public Param<String> resumeFrom() {
        return new Param<>(uid, "resumeFrom", "a solverstate to resume from, or a prefix for this fit's latest");
    }

    /** The seconds that a worker waits in {@code allreduce} for another that is alive but silent; 300 by default. */
    public IntParam timeout() {
        return Settings.positive(this, "timeout", "the seconds that a worker waits in allreduce for a silent one");
    }

    /** The seconds that training waits for Spark to have enough executors, or to replace one; 45 by default. */
    public IntParam slotTimeout() {
        return Settings.positive(this, "slotTimeout", "the seconds to wait for enough executors");
    }

    /** Sets {@link #solver()}. */
    public CaffeEstimator setSolver(String value) {
        return Settings.with(this, solver(), value);
    }

    /** Returns {@link #solver()}. */
    public String getSolver() {
        return getOrDefault(solver());
    }

    /** Sets {@link #net()}. */
    public CaffeEstimator setNet(String value) {
        return Settings.with(this, net(), value);
    }

    /** Returns {@link #net()}. */
    public String getNet() {
        return getOrDefault(net());
    }

    /** Sets {@link #deployNet()}. */
    public CaffeEstimator setDeployNet(String value) {
        return Settings.with(this, deployNet(), value);
    }

    /** Returns {@link #deployNet()}. */
    public String getDeployNet() {
        return getOrDefault(deployNet());
    }

    /** Sets {@link #weights()}. */
    public CaffeEstimator setWeights(String value) {
        return Settings.with(this, weights(), value);
    }

    /** Returns {@link #weights()}. */
    public String getWeights() {
        return getOrDefault(weights());
    }

    /** Sets {@link #mode()}. */
    public CaffeEstimator setMode(String value) {
        return Settings.with(this, mode(), value);
    }

    /** Returns {@link #mode()}. */
    public String getMode() {
        return getOrDefault(mode());
    }

    /** Sets {@link #numWorkers()}. */
    public CaffeEstimator setNumWorkers(int value) {
        return Settings.with(this, numWorkers(), value);
    }

    /** Returns {@link #numWorkers()}. */
    public int getNumWorkers() {
        return (Integer) getOrDefault(numWorkers());
    }

    /** Sets {@link #syncInterval()}. */
    public CaffeEstimator setSyncInterval(int value) {
        return Settings.with(this, syncInterval(), value);
    }

    /** Returns {@link #syncInterval()}. */
    public int getSyncInterval() {
        return (Integer) getOrDefault(syncInterval());
    }

    /** Sets {@link #maxIter()}. */
    public CaffeEstimator setMaxIter(int value) {
        return Settings.with(this, maxIter(), value);
    }

    /** Returns {@link #maxIter()}. */
    public int getMaxIter() {
        return (Integer) getOrDefault(maxIter());
    }

    /** Sets {@link #shuffle()}. */
    public CaffeEstimator setShuffle(boolean value) {
        return Settings.with(this, shuffle(), value);
    }

    /** Returns {@link #shuffle()}. */
    public boolean getShuffle() {
        return (Boolean) getOrDefault(shuffle());
    }

    /** Sets {@link #mirror()}. */
    public CaffeEstimator setMirror(boolean value) {
        return Settings.with(this, mirror(), value);
    }

    /** Returns {@link #mirror()}. */
    public boolean getMirror() {
        return (Boolean) getOrDefault(mirror());
    }

    /** Sets {@link #validationIndicatorCol()}. */
    public CaffeEstimator setValidationIndicatorCol(String value) {
        return Settings.with(this, validationIndicatorCol(), value);
    }

    /** Returns {@link #validationIndicatorCol()}. */
    public String getValidationIndicatorCol() {
        return getOrDefault(validationIndicatorCol());
    }

    /** Sets {@link #snapshotPrefix()}. */
    public CaffeEstimator setSnapshotPrefix(String value) {
        return Settings.with(this, snapshotPrefix(), value);
    }

    /** Returns {@link #snapshotPrefix()}. */
    public String getSnapshotPrefix() {
        return getOrDefault(snapshotPrefix());
    }

    /** Sets {@link #resumeFrom()}. */
    public CaffeEstimator setResumeFrom(String value) {
        return Settings.with(this, resumeFrom(), value);
    }

    /** Returns {@link #resumeFrom()}. */
    public String getResumeFrom() {
        return getOrDefault(resumeFrom());
    }

    /** Sets {@link #timeout()}. */
    public CaffeEstimator setTimeout(int value) {
        return Settings.with(this, timeout(), value);
    }

    /** Returns {@link #timeout()}. */
    public int getTimeout() {
        return (Integer) getOrDefault(timeout());
    }

    /** Sets {@link #slotTimeout()}. */
    public CaffeEstimator setSlotTimeout(int value) {
        return Settings.with(this, slotTimeout(), value);
    }

    /** Returns {@link #slotTimeout()}. */
    public int getSlotTimeout() {
        return (Integer) getOrDefault(slotTimeout());
    }

    /** Sets {@link #learningRate()}. */
    public CaffeEstimator setLearningRate(double value) {
        return Settings.with(this, learningRate(), value);
    }

    /** Returns {@link #learningRate()}. */
    public double getLearningRate() {
        return (Double) getOrDefault(learningRate());
    }

    /** Sets {@link #weightDecay()}. */
    public CaffeEstimator setWeightDecay(double value) {
        return Settings.with(this, weightDecay(), value);
    }

    /** Returns {@link #weightDecay()}. */
    public double getWeightDecay() {
        return (Double) getOrDefault(weightDecay());
    }

    /** Sets {@link #momentum()}. */
    public CaffeEstimator setMomentum(double value) {
        return Settings.with(this, momentum(), value);
    }

    /** Returns {@link #momentum()}. */
    public double getMomentum() {
        return (Double) getOrDefault(momentum());
    }
}
