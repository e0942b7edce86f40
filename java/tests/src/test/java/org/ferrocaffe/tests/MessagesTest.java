package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Comparator;
import java.util.Random;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.BlobProto;
import org.bytedeco.javacpp.caffe.BlobShape;
import org.bytedeco.javacpp.caffe.ConvolutionParameter;
import org.bytedeco.javacpp.caffe.LayerParameter;
import org.bytedeco.javacpp.caffe.Message;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.bytedeco.javacpp.caffe.PoolingParameter;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class MessagesTest {
    @Test
    void unsetFieldsReadAsTheirDefaults() {
        SolverParameter solver = new SolverParameter();
        assertEquals(caffe.SolverParameter_SolverMode_GPU, solver.solver_mode());
        assertEquals(-1L, solver.random_seed());
        assertEquals(1e-8f, solver.delta());
        assertEquals("SGD", solver.type().getString());
        assertTrue(solver.net_param().state().phase() == caffe.TEST && !solver.has_net_param());
        assertTrue(new ConvolutionParameter().bias_term());
        assertEquals(0, solver.ByteSize());
    }

    @Test
    void childrenAreLiveAndAnAdoptedOneStaysUsable() {
        SolverParameter solver = new SolverParameter();
        NetParameter net = new NetParameter();
        solver.set_allocated_net_param(net);
        net.add_layer().mutable_pooling_param().set_pool(caffe.PoolingParameter_PoolMethod_AVE);
        SolverParameter copy = new SolverParameter(solver);
        net.mutable_layer(0).set_name("caf\u00e9");
        assertEquals("caf\u00e9", solver.net_param().layer(0).name().getString());
        assertEquals("net_param {\n  layer {\n    pooling_param {\n      pool: AVE\n    }\n  }\n}\n",
            copy.DebugString().getString());
        assertEquals(1, solver.release_net_param().layer_size());
        assertNull(solver.release_net_param());
    }

    @Test
    void mergingAppendsListsAndOverridesScalars() {
        NetParameter first = Line.parse("name: 'a' input: 'x' state { level: 1 }", new NetParameter());
        first.MergeFrom(Line.parse("name: 'b' input: 'y' state { stage: 's' }", new NetParameter()));
        assertEquals("name: \"b\"\ninput: \"x\"\ninput: \"y\"\nstate {\n  level: 1\n  stage: \"s\"\n}\n",
            first.DebugString().getString());
    }

    @Test
    void badIndicesEnumsAndMissingRequiredFieldsAreCaught() {
        assertThrows(IndexOutOfBoundsException.class, () -> new BlobShape().dim(0));
        assertThrows(IndexOutOfBoundsException.class, () -> new BlobProto().set_data(0, 1));
        assertFails(IllegalArgumentException.class, () -> new PoolingParameter().set_pool(9), "9", "PoolMethod");
        LayerParameter layer = new LayerParameter();
        layer.mutable_clip_param().set_min(0);
        assertFalse(layer.IsInitialized());
        layer.mutable_clip_param().set_max(6);
        assertTrue(layer.IsInitialized());
    }

    @Test
    void unknownFieldsSurviveAndUnpackedFloatsAreRead() {
        // Field 5 (data) unpacked, holding 1.0; then field 15, which the schema lacks.
        byte[] wire = {5 << 3 | 5, 0, 0, (byte) 0x80, 0x3F, 15 << 3, 42};
        BlobProto blob = new BlobProto();
        assertTrue(parse(blob, wire));
        assertEquals(1, blob.data(0));
        assertArrayEquals(new byte[] {5 << 3 | 2, 4, 0, 0, (byte) 0x80, 0x3F, 15 << 3, 42}, serialize(blob));
    }

    /** The engine's parser and printer are independent of the Java code, so agreeing with them checks it. */
    @Test
    void randomMessagesSurviveTheBinaryAndTheTextFormat(@TempDir Path folder) throws Exception {
        String file = folder.resolve("message").toString();
        Random random = new Random(1);
        int classes = 0;
        for (Class<?> type : sortedByName(caffe.class.getClasses())) {
            if (type.getSuperclass() != Message.class) {
                continue;
            }
            classes++;
            Message message = (Message) type.getConstructor().newInstance();
            fill(message, random, 2);
            byte[] wire = serialize(message);
            assertEquals(wire.length, message.ByteSize());

            Message fromText = (Message) type.getConstructor().newInstance();
            caffe.WriteProtoToTextFile(message, file);
            caffe.ReadProtoFromTextFileOrDie(file, fromText);
            assertArrayEquals(wire, serialize(fromText), type.getName());

            Message fromBinary = (Message) type.getConstructor().newInstance();
            caffe.WriteProtoToBinaryFile(message, file);
            caffe.ReadProtoFromBinaryFileOrDie(file, fromBinary);
            assertArrayEquals(wire, serialize(fromBinary), type.getName());
        }
        assertTrue(classes > 60, classes + " message classes");
    }

    @Test
    void damagedBytesAreRefusedOrReadConsistently() throws Exception {
        Random random = new Random(2);
        NetParameter net = new NetParameter();
        fill(net, random, 1);
        int refused = 0;
        for (int round = 0; round < 1000; round++) {
            byte[] wire = serialize(net);
            wire[random.nextInt(wire.length)] = (byte) random.nextInt();
            NetParameter parsed = new NetParameter();
            if (parse(parsed, Arrays.copyOf(wire, wire.length - random.nextInt(2)))) {
                assertArrayEquals(serialize(parsed), serialize(new NetParameter(parsed)));
            } else {
                refused++;
            }
        }
        assertTrue(refused > 100 && refused < 900, refused + " were refused");
    }

    private static boolean parse(Message message, byte[] wire) {
        try (BytePointer bytes = new BytePointer(wire)) {
            return message.ParseFromArray(bytes, wire.length);
        }
    }

    private static byte[] serialize(Message message) {
        return message.SerializeAsString().getStringBytes();
    }

    /** Reflection's order is not fixed, and a seed should fix the test. */
    private static <T> T[] sortedByName(T[] members) {
        Arrays.sort(members, Comparator.comparing(Object::toString));
        return members;
    }

    /** Calls every setter with a random value. */
    private static void fill(Message message, Random random, int depth) throws ReflectiveOperationException {
        for (Method method : sortedByName(message.getClass().getDeclaredMethods())) {
            Class<?>[] parameters = method.getParameterTypes();
            if (parameters.length == 0 && Message.class.isAssignableFrom(method.getReturnType())) {
                if (depth > 0 && method.getName().matches("(add|mutable)_.*")) {
                    fill((Message) method.invoke(message), random, depth - 1);
                }
            } else if (parameters.length == 1 && method.getName().matches("(add|set)_.*")
                    && !Pointer.class.isAssignableFrom(parameters[0])) {
                try {
                    method.invoke(message, randomValue(parameters[0], random));
                } catch (InvocationTargetException notInTheEnum) {
                    // AnnotationType has only the value 0.
                    method.invoke(message, notInTheEnum.getCause().getMessage().contains("AnnotationType") ? 0 : 1);
                }
            }
        }
    }

    private static Object randomValue(Class<?> type, Random random) {
        switch (type.getSimpleName()) {
            case "int":
                return random.nextInt() >> random.nextInt(Integer.SIZE);
            case "long":
                return random.nextLong() >> random.nextInt(Long.SIZE);
            case "float":
                return (float) random.nextGaussian();
            case "double":
                return random.nextGaussian();
            case "boolean":
                return random.nextBoolean();
            default:
                return "\"\u00e9\\\n" + random.nextInt();
        }
    }
}
