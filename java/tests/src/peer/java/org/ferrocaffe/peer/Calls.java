package org.ferrocaffe.peer;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import org.bytedeco.caffe.Caffe;
import org.bytedeco.caffe.FloatBlob;
import org.bytedeco.caffe.Message;
import org.bytedeco.caffe.StringVector;
import org.bytedeco.caffe.global.caffe;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.javacpp.Loader;

/**
 * Makes seeded random calls of the presets' API and prints their results: {@code Calls FOLDER [opencv]}.
 *
 * <p>JavaCppPeerTest compiles this package and runs it on the real preset and on Ferrocaffe. It keeps to what
 * JavaCPP 1.2 has.
 */
public final class Calls {
    static final Random RANDOM = new Random(Long.getLong("seed", 1));
    static final int ROUNDS = Integer.getInteger("rounds", 6);

    private static Path folder;

    private Calls() {}

    /** The folder is for files of its own. */
    public static void main(String[] args) throws Exception {
        folder = Paths.get(args[0]);
        Loader.load(caffe.class);
        Loader.load(Caffe.class);
        Caffe.set_mode(Caffe.CPU);
        LayerCalls.describeTypes();
        for (int round = 0; round < ROUNDS; round++) {
            BlobCalls.run();
            MessageCalls.run();
            LayerCalls.run();
            NetCalls.runNet();
            NetCalls.runSolver(round);
        }
        if (args.length > 1) {
            // By name, so that the rest compiles without OpenCV.
            Class.forName("org.ferrocaffe.peer.ImageCalls").getDeclaredMethod("run").invoke(null);
        }
    }

    static int between(int least, int most) {
        return least + RANDOM.nextInt(most - least + 1);
    }

    static float[] floats(int count) {
        float[] values = new float[count];
        for (int i = 0; i < count; i++) {
            values[i] = 2 * RANDOM.nextFloat() - 1;
        }
        return values;
    }

    static FloatBlob fill(FloatBlob blob) {
        blob.mutable_cpu_data().put(floats(blob.count()));
        return blob;
    }

    static void fillLabels(FloatBlob blob, int classes) {
        for (int i = 0; i < blob.count(); i++) {
            blob.mutable_cpu_data().put(i, RANDOM.nextInt(classes));
        }
    }

    /** Its name ends in a NUL, as some programs pass theirs. */
    static String file(String text) throws IOException {
        return Files.write(folder.resolve("definition.prototxt"), text.getBytes(StandardCharsets.UTF_8)) + "\0";
    }

    static <M extends Message> M parse(String text, M message) throws IOException {
        caffe.ReadProtoFromTextFileOrDie(file(text), message);
        return message;
    }

    /** These are compared exactly. */
    static void print(String what, Object... values) {
        System.out.println(what + " = " + Arrays.deepToString(values).replace('\n', '/'));
    }

    /** These may differ by rounding. */
    static void printFloats(String what, float... values) {
        System.out.println(what + " ~ " + Arrays.toString(values).replaceAll("[\\[,\\]]", ""));
    }

    static void printFloats(String what, FloatPointer pointer, long count) {
        float[] values = new float[(int) count];
        if (count > 0) {
            pointer.get(values);
        }
        printFloats(what, values);
    }

    static void printData(String what, FloatBlob blob) {
        printFloats(what + " data " + text(blob.shape_string()), blob.cpu_data(), blob.count());
    }

    static void printDiff(String what, FloatBlob blob) {
        printFloats(what + " diff " + text(blob.shape_string()), blob.cpu_diff(), blob.count());
    }

    /** The preset gives a null pointer for an empty string or vector. */
    static String text(BytePointer string) {
        return string == null || string.isNull() ? "" : string.getString();
    }

    static int[] ints(IntPointer pointer) {
        int[] values = new int[pointer == null ? 0 : (int) pointer.limit()];
        for (int i = 0; i < values.length; i++) {
            values[i] = pointer.get(i);
        }
        return values;
    }

    static List<String> texts(StringVector vector) {
        List<String> values = new ArrayList<>();
        for (StringVector.Iterator at = vector.begin(); !at.equals(vector.end()); at.increment()) {
            values.add(text(at.get()));
        }
        return values;
    }
}
