package org.bytedeco.caffe.global;

import java.util.function.Supplier;
import org.bytedeco.caffe.DB;
import org.bytedeco.caffe.Datum;
import org.bytedeco.caffe.Message;
import org.bytedeco.caffe.NetParameter;
import org.bytedeco.caffe.SolverParameter;
import org.bytedeco.javacpp.annotation.Platform;
import org.bytedeco.javacpp.annotation.Properties;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.FileException;
import org.ferrocaffe.internal.DataOps;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.javacpp.internal.Database;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.Proxy;

/** Caffe's functions and constants. Where Caffe ends the process, these throw an unchecked exception. */
// The '#' tells JavaCPP's Loader that there is no library for it to load.
@Properties(@Platform(library = "jnicaffe#"))
public class caffe {
    public static final int READ = 0;
    public static final int WRITE = 1;
    public static final int NEW = 2;

    /** Parses only: old fields are not upgraded. */
    public static void ReadProtoFromTextFileOrDie(String filename, Message proto) {
        Fields fields = Fields.of(proto);
        fields.replace(Engine.get().readText(fields.typeName(), filename));
    }

    /** Logs malformed text and returns false; throws if the file cannot be read. */
    public static boolean ReadProtoFromTextFile(String filename, Message proto) {
        return succeeds(() -> ReadProtoFromTextFileOrDie(filename, proto));
    }

    public static void ReadProtoFromBinaryFileOrDie(String filename, Message proto) {
        Fields fields = Fields.of(proto);
        fields.replace(Engine.get().readBinary(fields.typeName(), filename));
    }

    /** Logs malformed contents and returns false; throws if the file cannot be read. */
    public static boolean ReadProtoFromBinaryFile(String filename, Message proto) {
        return succeeds(() -> ReadProtoFromBinaryFileOrDie(filename, proto));
    }

    public static void WriteProtoToTextFile(Message proto, String filename) {
        Fields fields = Fields.of(proto);
        Engine.get().writeFile(filename, Engine.get().formatText(fields.typeName(), fields.toBytes()));
    }

    public static void WriteProtoToBinaryFile(Message proto, String filename) {
        Engine.get().writeFile(filename, Fields.of(proto).toBytes());
    }

    public static void ReadNetParamsFromTextFileOrDie(String filename, NetParameter param) {
        Fields.of(param).replace(Engine.get().upgradeNet(Engine.get().readText(Engine.NET, filename)));
    }

    public static void ReadNetParamsFromBinaryFileOrDie(String filename, NetParameter param) {
        Fields.of(param).replace(Engine.get().upgradeNet(Engine.get().readBinary(Engine.NET, filename)));
    }

    public static void ReadSolverParamsFromTextFileOrDie(String filename, SolverParameter param) {
        Fields.of(param).replace(Engine.get().upgradeSolver(Engine.get().readText(Engine.SOLVER, filename)));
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
        return fills(d, () -> DataOps.get().readImage(f, label, h, w, color, format));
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
        return fills(datum, () -> DataOps.get().readFile(file, label));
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

    /** The backend is {@code lmdb} or {@code leveldb}. */
    public static DB GetDB(String backend) {
        return new DB(Proxy.proxyTo(new Database(backend)));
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
