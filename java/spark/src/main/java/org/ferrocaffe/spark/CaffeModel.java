package org.ferrocaffe.spark;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Collections;
import org.apache.spark.api.java.function.MapPartitionsFunction;
import org.apache.spark.broadcast.Broadcast;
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
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.FileException;
import org.ferrocaffe.internal.DefinitionOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeNet;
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
    /** Of the saved folder. */
    private static final String FORMAT = "1";
    private static final String FORMAT_FILE = "/data/version";
    private static final String NET_FILE = "/data/net.prototxt";
    private static final String WEIGHTS_FILE = "/data/weights.caffemodel";

    private final String uid;
    /** The layers of the TEST phase. */
    private byte[] net;
    private Weights weights;
    private transient Dataset<Row> history;

    /** For Spark, which loads and copies stages this way. The model has no net; use {@link #fromFiles}. */
    public CaffeModel(String uid) {
        this.uid = uid;
        Settings.setSharedDefaults(this);
    }

    CaffeModel(String uid, byte[] net, Weights weights, Dataset<Row> history) {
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
        try (NativeNet built = NativeNet.create(Services.get().withoutFillers(net), NativeOptions.CPU)) {
            boolean isPartial = Services.get().loadWeightsFrom(built, caffemodel, weightsSource).length > 0;
            Weights weights = new Weights(caffemodel, isPartial);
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
                HadoopFiles files = new HadoopFiles(sparkSession().sparkContext().hadoopConfiguration());
                String format = new String(files.read(path + FORMAT_FILE), StandardCharsets.UTF_8).trim();
                if (!FORMAT.equals(format)) {
                    throw new FileException(path + " has the format " + format + ", which needs a newer Ferrocaffe");
                }
                CaffeModel model = (CaffeModel) stage;
                CaffeModel contents = checked(files.read(path + NET_FILE), path + NET_FILE,
                    files.read(path + WEIGHTS_FILE), path + WEIGHTS_FILE);
                model.net = contents.net;
                model.weights = contents.weights;
                return model;
            }
        };
    }

    /** Loads what {@link #write()} saved. */
    public static CaffeModel load(String path) {
        return read().load(path);
    }

    /** Returns a writer of a folder with the parameters, and with the net and its weights as Caffe's two files. */
    @Override
    public MLWriter write() {
        checkHasNet();
        return new DefaultParamsWriter(this) {
            @Override
            public void saveImpl(String path) {
                super.saveImpl(path);
                HadoopFiles files = new HadoopFiles(sparkSession().sparkContext().hadoopConfiguration());
                files.write(path + NET_FILE, Engine.get().formatText(Engine.NET, net));
                files.write(path + WEIGHTS_FILE, weights.caffemodel);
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
     * @throws IllegalStateException unless the model comes straight from an estimator
     */
    public Dataset<Row> history() {
        if (history == null) {
            throw new IllegalStateException("only a model that an estimator has just made has a history");
        }
        return history;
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
        return scoring(schema).schema;
    }

    @Override
    public Dataset<Row> transform(Dataset<?> dataset) {
        Scoring scoring = scoring(dataset.schema());
        String id = weights.id;
        Broadcast<byte[]> broadcast = weights.in(dataset.sparkSession().sparkContext());
        MapPartitionsFunction<Row, Row> score =
            rows -> rows.hasNext() ? new ScoredRows(rows, scoring, id, broadcast) : Collections.emptyIterator();
        return Frames.map(dataset.toDF(), score, scoring.schema);
    }

    private Scoring scoring(StructType schema) {
        checkHasNet();
        if (getInputCols().length > 0) {
            Scoring.checkInputNames(this, Outline.inputNames(net));
        }
        Scoring scoring = new Scoring(net, schema, this);
        weights.require(net, scoring.outputs);
        return scoring;
    }

    private void checkHasNet() {
        if (net == null) {
            throw new IllegalStateException("the model has no net; make one with CaffeModel.fromFiles");
        }
    }
}
