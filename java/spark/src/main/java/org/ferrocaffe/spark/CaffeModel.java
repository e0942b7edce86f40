package org.ferrocaffe.spark;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;
import org.apache.hadoop.fs.FileSystem;
import org.apache.spark.SparkContext;
import org.apache.spark.ml.Model;
import org.apache.spark.ml.param.ParamMap;
import org.apache.spark.ml.util.DefaultParamsReader;
import org.apache.spark.ml.util.DefaultParamsWriter;
import org.apache.spark.ml.util.Identifiable$;
import org.apache.spark.ml.util.MLReader;
import org.apache.spark.ml.util.MLWritable;
import org.apache.spark.ml.util.MLWriter;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.FileException;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.internal.DefinitionOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeModel;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.Services;

/**
 * A trained net that adds any of its blobs to a DataFrame, as columns.
 *
 * <pre>{@code
 * Dataset<Row> scored = CaffeModel.fromFiles("deploy.prototxt", "hdfs:/models/googlenet.caffemodel")
 *     .setInputCol("data", "content").setMean(104, 117, 123).setOutputCols("prob")
 *     .transform(spark.read().format("binaryFile").load("hdfs:/photos"));
 * }</pre>
 *
 * <p>Only the layers that those blobs depend on are run, so a training net scores rows that have no labels.
 */
public final class CaffeModel extends Model<CaffeModel> implements CaffeParams<CaffeModel>, MLWritable {
    private static final long serialVersionUID = 1;
    /** Of the saved folder. Format 1 is the same without a history. */
    private static final String FORMAT = "2";
    private static final String FORMAT_FILE = "/data/version";
    private static final String NET_FILE = "/data/net.prototxt";
    private static final String WEIGHTS_FILE = "/data/weights.caffemodel";
    private static final String HISTORY_FILE = "/data/history.json";

    private final String uid;
    /** The layers of the TEST phase. */
    private byte[] net;
    private Weights weights;
    /** Null unless an estimator made the model. */
    private History history;

    /** For Spark, which loads and copies stages this way. The model has no net; use {@link #fromFiles}. */
    public CaffeModel(String uid) {
        this.uid = uid;
        Settings.setSharedDefaults(this);
    }

    CaffeModel(String uid, byte[] net, Weights weights, History history) {
        this(uid);
        this.net = net;
        this.weights = weights;
        this.history = history;
    }

    /** Reads a definition and its weights from any Hadoop paths, and checks that they fit. */
    public static CaffeModel fromFiles(String prototxt, String caffemodel) {
        HadoopFiles files = HadoopFiles.onDriver();
        return checked(files.read(prototxt), prototxt, files.read(caffemodel), caffemodel);
    }

    /** Does what {@link #fromFiles} does, with the contents of the files. */
    public static CaffeModel fromBytes(byte[] prototxt, byte[] caffemodel) {
        return checked(prototxt, "the definition in memory", caffemodel.clone(), "the weights in memory");
    }

    private static CaffeModel checked(byte[] prototxt, String source, byte[] caffemodel, String weightsSource) {
        byte[] net = testPhase(Services.get().parseNet(prototxt, source));
        try (NativeModel built = NativeModel.load(net, caffemodel, weightsSource, NativeOptions.CPU)) {
            Weights weights = new Weights(caffemodel, built.layersWithoutWeights().length > 0);
            return new CaffeModel(Identifiable$.MODULE$.randomUID("caffe"), net, weights, null);
        }
    }

    static byte[] testPhase(byte[] definition) {
        return DefinitionOps.get().fedNet(definition, new byte[0], true, new int[0]);
    }

    /** Returns a reader of what {@link #write()} saved. */
    public static MLReader<CaffeModel> read() {
        return new MLReader<CaffeModel>() {
            @Override
            public CaffeModel load(String path) {
                Object stage = new DefaultParamsReader<>().session(sparkSession()).load(path);
                if (!(stage instanceof CaffeModel)) {
                    throw new FileException(path + " holds a " + stage.getClass().getName() + ", not a CaffeModel");
                }
                HadoopFiles files = HadoopFiles.of(sparkSession());
                String format = new String(files.read(path + FORMAT_FILE), StandardCharsets.UTF_8).trim();
                if (!FORMAT.equals(format) && !"1".equals(format)) {
                    throw new FileException(path + " has the format " + format + ", which needs a newer Ferrocaffe");
                }
                CaffeModel model = (CaffeModel) stage;
                CaffeModel contents = checked(files.read(path + NET_FILE), path + NET_FILE,
                    files.read(path + WEIGHTS_FILE), path + WEIGHTS_FILE);
                model.net = contents.net;
                model.weights = contents.weights;
                if (files.with("find", path + HISTORY_FILE, FileSystem::exists)) {
                    model.history = History.fromJson(files.read(path + HISTORY_FILE), path + HISTORY_FILE);
                }
                return model;
            }
        };
    }

    /** Loads what {@link #write()} saved. */
    public static CaffeModel load(String path) {
        return read().load(path);
    }

    /** Returns a writer of a folder with the parameters, the history, and the net and weights as Caffe's files. */
    @Override
    public MLWriter write() {
        checkHasNet();
        return new DefaultParamsWriter(this) {
            @Override
            public void saveImpl(String path) {
                super.saveImpl(path);
                HadoopFiles files = HadoopFiles.of(sparkSession());
                files.write(path + NET_FILE, Engine.get().formatText(Engine.NET, net));
                files.write(path + WEIGHTS_FILE, weights.caffemodel);
                if (history != null) {
                    files.write(path + HISTORY_FILE, history.toJson());
                }
                files.write(path + FORMAT_FILE, FORMAT.getBytes(StandardCharsets.UTF_8));
            }
        };
    }

    @Override
    public void save(String path) throws IOException {
        write().save(path);
    }

    /** Returns the contents of the model's caffemodel. */
    public byte[] weightsAsBytes() {
        checkHasNet();
        return weights.caffemodel.clone();
    }

    /**
     * Returns how training went: {@code iteration}, {@code loss}, {@code learningRate}, {@code seconds}, and a map
     * {@code validation} from the test net's outputs to their means.
     *
     * @throws IllegalStateException if the model came from files, or was saved in format 1
     */
    public Dataset<Row> history() {
        if (history == null) {
            throw new IllegalStateException("the model has no history: it came from files, or an older Ferrocaffe "
                + "saved it");
        }
        return history.toDataFrame(SparkSession.active());
    }

    @Override
    public String uid() {
        return uid;
    }

    @Override
    public CaffeModel copy(ParamMap extra) {
        return copyValues(new CaffeModel(uid, net, weights, history), extra).setParent(parent());
    }

    @Override
    public StructType transformSchema(StructType schema) {
        return Scoring.extend(schema, passes(schema));
    }

    @Override
    public Dataset<Row> transform(Dataset<?> dataset) {
        SparkContext context = dataset.sparkSession().sparkContext();
        List<Scoring> passes = passes(dataset.schema());
        Scoring.extend(dataset.schema(), passes);
        reportMemory(context, passes);
        return SqlFunctions.addScores(dataset.toDF(), passes, weights.in(context), "skip".equals(getHandleInvalid()));
    }

    /**
     * Makes the model, with its present parameters, a SQL function of a session. The function takes the inputs that
     * its results depend on, in the net's order. It gives the one column that {@link #transform} would add, or a struct
     * of several. An invalid row gets nulls under {@code skip} too.
     */
    public void registerFunction(SparkSession spark, String name) {
        checkHasNet();
        CaffeModel fixed = copy(new ParamMap()).setInputCols();
        byte[] sized = Outline.sized(net, this);
        List<String> blobs = new ArrayList<>();
        if (BlobScoring.isWanted(this)) {
            blobs.addAll(BlobScoring.columns(sized, this).keySet());
        }
        Stream.of(getClassesCol(), getDetectionsCol()).filter(entry -> !entry.isEmpty())
            .forEach(entry -> blobs.addAll(Arrays.asList(PhotoScoring.blobs(sized, entry))));
        List<String> inputs = new ArrayList<>(Outline.upTo(sized, blobs.toArray(new String[0])).inputs.keySet());
        SqlFunctions.register(spark, name, inputs, schema -> {
            List<Scoring> passes = fixed.passes(schema);
            reportMemory(spark.sparkContext(), passes);
            return passes;
        }, weights.in(spark.sparkContext()));
    }

    private static void reportMemory(SparkContext context, List<Scoring> passes) {
        int tasks = NativeMemory.tasksPerExecutor(context);
        NativeMemory.report(context, "Scoring", "executor",
            passes.stream().mapToLong(pass -> NativeMemory.ofScoring(pass, tasks)).sum());
    }

    private List<Scoring> passes(StructType schema) {
        checkHasNet();
        Scoring.checkInputNames(this, inputNames());
        List<Scoring> passes = Scoring.all(net, schema, this);
        passes.forEach(pass -> pass.check(weights));
        return passes;
    }

    private List<String> inputNames() {
        byte[] sized = Outline.sized(net, this);
        try {
            return Outline.inputNames(sized);
        } catch (ShapeException e) {
            // Loading has refused all other nets whose shapes do not fit.
            throw new ShapeException(e.getMessage() + "; give the input a size that fits with setInputSize");
        }
    }

    private void checkHasNet() {
        if (net == null) {
            throw new IllegalStateException("the model has no net; make one with CaffeModel.fromFiles");
        }
    }
}
