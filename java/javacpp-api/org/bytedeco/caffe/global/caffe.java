package org.bytedeco.caffe.global;

import org.bytedeco.caffe.Message;
import org.bytedeco.caffe.NetParameter;
import org.bytedeco.caffe.SolverParameter;
import org.bytedeco.javacpp.annotation.Platform;
import org.bytedeco.javacpp.annotation.Properties;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.javacpp.internal.Fields;

/** Caffe's functions and constants. Where Caffe ends the process, these throw an unchecked exception. */
// The '#' tells JavaCPP's Loader that there is no library for it to load.
@Properties(@Platform(library = "jnicaffe#"))
public class caffe {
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
