package org.bytedeco.caffe.global;

import java.util.function.Supplier;
import org.bytedeco.caffe.DB;
import org.bytedeco.caffe.Datum;
import org.bytedeco.caffe.FillerParameter;
import org.bytedeco.caffe.FloatFiller;
import org.bytedeco.caffe.Message;
import org.bytedeco.caffe.NetParameter;
import org.bytedeco.caffe.SolverParameter;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerPointer;
import org.bytedeco.javacpp.annotation.Platform;
import org.bytedeco.javacpp.annotation.Properties;
import org.bytedeco.opencv.opencv_core.Mat;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.FileException;
import org.ferrocaffe.internal.BlobOps;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.javacpp.internal.Database;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.JavaCppVersions;
import org.ferrocaffe.javacpp.internal.Mats;
import org.ferrocaffe.javacpp.internal.Pointers;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Caffe's functions and constants. Where Caffe ends the process, these throw an unchecked exception. */
@Properties(@Platform(library = JavaCppVersions.LIBRARY))
public class caffe extends org.bytedeco.caffe.presets.caffe {
    public static final int READ = 0;
    public static final int WRITE = 1;
    public static final int NEW = 2;

    public static final int NONE = 0;
    public static final int STOP = 1;
    public static final int SNAPSHOT = 2;

    /** Loads the engine. The arguments stay as they are: {@code java.util.logging} takes the place of glog's flags. */
    public static void GlobalInit(int[] argc, PointerPointer<?> argv) {
        Engine.get();
    }

    /** Parses only: old fields are not upgraded. */
    public static void ReadProtoFromTextFileOrDie(String filename, Message proto) {
        Fields fields = Fields.of(proto);
        fields.replace(Engine.get().readText(fields.typeName(), Pointers.text(filename)));
    }

    /** Logs malformed text and returns false; throws if the file cannot be read. */
    public static boolean ReadProtoFromTextFile(String filename, Message proto) {
        return succeeds(() -> ReadProtoFromTextFileOrDie(filename, proto));
    }

    public static void ReadProtoFromBinaryFileOrDie(String filename, Message proto) {
        Fields fields = Fields.of(proto);
        fields.replace(Engine.get().readBinary(fields.typeName(), Pointers.text(filename)));
    }

    /** Logs malformed contents and returns false; throws if the file cannot be read. */
    public static boolean ReadProtoFromBinaryFile(String filename, Message proto) {
        return succeeds(() -> ReadProtoFromBinaryFileOrDie(filename, proto));
    }

    public static void WriteProtoToTextFile(Message proto, String filename) {
        Fields fields = Fields.of(proto);
        byte[] text = Engine.get().formatText(fields.typeName(), fields.toBytes());
        Engine.get().writeFile(Pointers.text(filename), text);
    }

    public static void WriteProtoToBinaryFile(Message proto, String filename) {
        Engine.get().writeFile(Pointers.text(filename), Fields.of(proto).toBytes());
    }

    public static void ReadNetParamsFromTextFileOrDie(String filename, NetParameter param) {
        byte[] wire = Engine.get().readText(Engine.NET, Pointers.text(filename));
        Fields.of(param).replace(Engine.get().upgradeNet(wire));
    }

    public static void ReadNetParamsFromBinaryFileOrDie(String filename, NetParameter param) {
        byte[] wire = Engine.get().readBinary(Engine.NET, Pointers.text(filename));
        Fields.of(param).replace(Engine.get().upgradeNet(wire));
    }

    public static void ReadSolverParamsFromTextFileOrDie(String filename, SolverParameter param) {
        byte[] wire = Engine.get().readText(Engine.SOLVER, Pointers.text(filename));
        Fields.of(param).replace(Engine.get().upgradeSolver(wire));
    }

    /** Logs the cause and returns false if the message cannot be upgraded. */
    public static boolean UpgradeNetAsNeeded(String paramFile, NetParameter param) {
        return succeeds(() -> Fields.of(param).replace(Engine.get().upgradeNet(Fields.of(param).toBytes())));
    }

    public static boolean UpgradeSolverAsNeeded(String paramFile, SolverParameter param) {
        return succeeds(() -> Fields.of(param).replace(Engine.get().upgradeSolver(Fields.of(param).toBytes())));
    }

    /** Logs the cause and returns false if the image cannot be read. An empty format stores raw pixels. */
    public static boolean ReadImageToDatum(String f, int label, int h, int w, boolean color, String format, Datum d) {
        return fills(d, () -> DataOps.get().readImage(Pointers.text(f), label, h, w, color, Pointers.text(format)));
    }

    public static boolean ReadImageToDatum(String file, int label, int height, int width, boolean color, Datum datum) {
        return ReadImageToDatum(file, label, height, width, color, "", datum);
    }

    public static boolean ReadImageToDatum(String file, int label, int height, int width, Datum datum) {
        return ReadImageToDatum(file, label, height, width, true, datum);
    }

    public static boolean ReadImageToDatum(String file, int label, boolean isColor, Datum datum) {
        return ReadImageToDatum(file, label, 0, 0, isColor, datum);
    }

    public static boolean ReadImageToDatum(String file, int label, String format, Datum datum) {
        return ReadImageToDatum(file, label, 0, 0, true, format, datum);
    }

    public static boolean ReadImageToDatum(String file, int label, Datum datum) {
        return ReadImageToDatum(file, label, true, datum);
    }

    public static boolean ReadFileToDatum(String file, int label, Datum datum) {
        return fills(datum, () -> DataOps.get().readFile(Pointers.text(file), label));
    }

    public static boolean ReadFileToDatum(String file, Datum datum) {
        return ReadFileToDatum(file, -1, datum);
    }

    /** Returns false, and changes nothing, unless the datum holds an image file. */
    public static boolean DecodeDatum(Datum datum, boolean isColor) {
        return decode(datum, false, isColor);
    }

    public static boolean DecodeDatumNative(Datum datum) {
        return decode(datum, true, false);
    }

    // These need OpenCV.

    /** Logs the cause and returns an empty {@code Mat} if the image cannot be read. */
    public static Mat ReadImageToCVMat(String file, int height, int width, boolean isColor) {
        Datum datum = new Datum();
        ReadImageToDatum(file, 0, height, width, isColor, datum);
        return Mats.fromDatum(Mat.class, Fields.of(datum));
    }

    public static Mat ReadImageToCVMat(String file, int height, int width) {
        return ReadImageToCVMat(file, height, width, true);
    }

    public static Mat ReadImageToCVMat(String file, boolean isColor) {
        return ReadImageToCVMat(file, 0, 0, isColor);
    }

    public static Mat ReadImageToCVMat(String file) {
        return ReadImageToCVMat(file, true);
    }

    public static Mat DecodeDatumToCVMat(Datum datum, boolean isColor) {
        return Mats.fromDatum(Mat.class, decodedCopy(datum, false, isColor));
    }

    public static Mat DecodeDatumToCVMatNative(Datum datum) {
        return Mats.fromDatum(Mat.class, decodedCopy(datum, true, false));
    }

    /** The datum keeps its label. */
    public static void CVMatToDatum(Mat image, Datum datum) {
        Mats.store(image, Fields.of(datum));
    }

    private static Fields decodedCopy(Datum datum, boolean keepColors, boolean isColor) {
        Datum decoded = new Datum(datum);
        if (!decode(decoded, keepColors, isColor)) {
            throw new IllegalArgumentException("the Datum holds no image file");
        }
        return Fields.of(decoded);
    }

    // The math functions that take arrays are in Math.template.

    public static void caffe_memset(long bytes, int value, Pointer x) {
        Pointers.set(x, value, bytes);
    }

    public static int caffe_rng_rand() {
        return (int) BlobOps.get().randomBits();
    }

    public static float caffe_nextafter_float(float value) {
        return Math.nextAfter(value, Float.MAX_VALUE);
    }

    public static byte caffe_sign_float(float value) {
        return (byte) Math.signum(value);
    }

    public static FloatFiller GetFloatFiller(FillerParameter param) {
        return new FloatFiller(Proxy.proxyTo(Fields.of(param).toBytes()));
    }

    /** The backend is {@code lmdb} or {@code leveldb}. */
    public static DB GetDB(String backend) {
        return new DB(Proxy.proxyTo(new Database(Pointers.text(backend))));
    }

    public static DB GetDB(int backend) {
        return GetDB(backend == DataParameter_DB_LMDB ? "lmdb" : backend == DataParameter_DB_LEVELDB ? "leveldb"
            : Integer.toString(backend));
    }

    private static boolean decode(Datum datum, boolean keepColors, boolean isColor) {
        if (!datum.encoded()) {
            return false;
        }
        Fields.of(datum).replace(DataOps.get().decodeDatum(Fields.of(datum).toBytes(), keepColors, isColor));
        return true;
    }

    private static boolean fills(Datum datum, Supplier<byte[]> reader) {
        try {
            return succeeds(() -> Fields.of(datum).replace(reader.get()));
        } catch (FileException e) {
            Engine.LOG.severe(e.getMessage());
            return false;
        }
    }

    private static boolean succeeds(Runnable action) {
        try {
            action.run();
            return true;
        } catch (DefinitionException e) {
            Engine.LOG.severe(e.getMessage());
            return false;
        }
    }
}
