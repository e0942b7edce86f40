package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Path;
import java.nio.file.Paths;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.BlobProto;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.Datum;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatBlobVector;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatSGDSolver;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.Device;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.Solver;
import org.ferrocaffe.javacpp.Placement;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

/** What ends the process in Caffe is an exception here, and the JVM goes on. */
class ErrorsTest {
    @TempDir
    Path folder;

    /** Asks for a GPU in every way, and then works on the CPU. */
    static final class AskForGpu {
        public static void main(String[] args) {
            Executable[] requests = {
                () -> Caffe.set_mode(Caffe.GPU),
                () -> Caffe.SetDevice(0),
                () -> Line.net(Options.defaults().withDevice(Device.gpu(0))),
                () -> Solver.parse(Line.SOLVER, Options.defaults().withDevice(Device.gpu(0))),
            };
            for (Executable request : requests) {
                System.out.println(assertThrows(DeviceException.class, request).getMessage());
            }
            assertEquals(Caffe.CPU, Caffe.mode());
            assertEquals(Line.LOSS, Line.floatNet().ForwardBackward(), 1e-6);
        }
    }

    /** Asks for a GPU, and prints where the net ran. */
    static final class FallBack {
        public static void main(String[] args) {
            for (int task = 0; task < 3; task++) {
                Caffe.set_mode(Caffe.GPU);
                Caffe.SetDevice(0);
            }
            FloatNet net = Line.floatNet();
            net.Forward();
            System.out.println(Placement.device(net));
        }
    }

    @Test
    void askingForAMissingGpuSaysWhatIsMissing() throws Exception {
        String[] messages = Child.succeed(Child.withoutGpu(Child.jvm(AskForGpu.class.getName()))).out.split("\n");
        assertTrue(messages.length >= 4);
        assertTrue(messages[0].matches("(?i).*(libcuda|driver|device|GPU).*"), messages[0]);
    }

    @Test
    void fallingBackToTheCpuNeedsASettingAndIsLoggedOnce() throws Exception {
        Child child =
            Child.succeed(Child.withoutGpu(Child.jvm("-Dferrocaffe.cpu_fallback=true", FallBack.class.getName())));
        assertEquals("CPU", child.out.trim());
        assertEquals(2, child.err.split("WARNING: Running on the CPU").length, child.err);
    }

    @Test
    void aMissingFileIsNamed() {
        String missing = folder.resolve("nowhere").toString();
        assertFails(FileException.class, () -> caffe.ReadProtoFromTextFileOrDie(missing, new NetParameter()), missing);
        assertFails(FileException.class, () -> caffe.ReadProtoFromBinaryFileOrDie(missing, new BlobProto()), missing);
        assertFails(FileException.class, () -> new FloatNet(missing, caffe.TEST), missing);
        assertFails(FileException.class, () -> new FloatSGDSolver(missing), missing);
        assertFails(FileException.class, () -> Line.floatNet().CopyTrainedLayersFrom(missing), missing);
        assertFails(FileException.class, () -> Net.load(Paths.get(missing), Phase.TEST, Options.defaults()), missing);
        assertFails(FileException.class, () -> caffe.WriteProtoToBinaryFile(new Datum(), missing + "/x"), missing);
    }

    @Test
    void aBadPrototxtGivesFileLineAndColumnAndChangesNothing() throws IOException {
        String text = "name: 'a'\nlayer {\n  tipe: 'ReLU'\n}\n";
        String file = Checks.write(folder.resolve("bad.prototxt"), text).toString();
        NetParameter param = new NetParameter();
        param.set_name("kept");
        assertFails(DefinitionException.class, () -> caffe.ReadProtoFromTextFileOrDie(file, param),
            file + ":3:3", "tipe");
        assertFalse(caffe.ReadProtoFromTextFile(file, param));
        assertFails(DefinitionException.class, () -> caffe.ReadProtoFromBinaryFileOrDie(file, param), file);
        assertEquals("kept", param.name().getString());
    }

    @Test
    void anUnknownLayerTypeIsNamed() {
        assertFails(DefinitionException.class,
            () -> Net.parse(Line.NET.replace("InnerProduct", "InnerProdukt"), Phase.TEST, Options.defaults()),
            "InnerProdukt");
    }

    @Test
    void aWrongShapeIsRefusedAndTheNetGoesOn() {
        FloatNet net = Line.floatNet();
        FloatBlob label = new FloatBlob(new int[] {1});
        assertFails(ShapeException.class,
            () -> net.ForwardBackward(new FloatBlobVector(new FloatBlob(new int[] {1, 37}), label)), "37");
        assertFails(IllegalArgumentException.class, () -> net.ForwardBackward(new FloatBlobVector(2)), "element 0");
        assertFails(ShapeException.class, () -> Line.net(Options.defaults()).blob("x").write(new float[3]), "2", "3");
        assertEquals(Line.LOSS, net.ForwardBackward(), 1e-6);
    }

    @Test
    void impossibleShapesAreRefusedBeforeAllocating() {
        assertFails(ShapeException.class, () -> new FloatBlob(new int[] {2, -5}), "-5");
        assertFails(ShapeException.class, () -> new FloatBlob(65536, 65536, 65536, 65536), "65536");
        assertFails(ShapeException.class, () -> new FloatBlob(1, 2, 3, 4).CopyFrom(new FloatBlob(4, 3, 2, 1)));
    }

    @Test
    void badArgumentsAreRefused() {
        FloatNet net = Line.floatNet();
        assertFails(IllegalArgumentException.class, () -> Caffe.set_mode(2), "2");
        assertFails(IllegalArgumentException.class, () -> Caffe.SetDevice(-1), "-1");
        assertFails(IllegalArgumentException.class, () -> new FloatNet(Cifar.PROTOTXT, 5), "5");
        assertFails(IllegalArgumentException.class, () -> net.CopyTrainedLayersFrom((String) null), "null");
        assertFails(IllegalArgumentException.class, () -> net.ForwardFromTo(0, 99), "99");
        assertFails(IllegalArgumentException.class, () -> Line.net(Options.defaults()).blob("y"), "'y'", "scores");
        assertThrows(NullPointerException.class, () -> new FloatNet((NetParameter) null));
        assertThrows(ClassCastException.class, () -> new FloatBlob((Pointer) net));
        assertThrows(ClassCastException.class, () -> new NetParameter((Pointer) new SolverParameter()));
        assertNull(net.blob_by_name("y"));
    }
}
