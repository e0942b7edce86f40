package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertClose;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.FloatBlobVector;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.ferrocaffe.Device;
import org.ferrocaffe.javacpp.Placement;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** cifar10_quick through the JavaCPP API, as the Scala example runs it. */
class CifarForwardBackwardTest {
    @Test
    void readingAndBuildingLeaveTheTopLevelInputsInTheMessage() {
        Cifar cifar = new Cifar();
        assertEquals(2, cifar.param.input_size());
        assertEquals("label", cifar.param.input(1).getString());
        assertEquals("conv1", cifar.param.layer(0).name().getString());
        assertEquals("100 3 32 32 (307200)", cifar.inputs.get(0).shape_string().getString());
        assertEquals("100 1 (100)", cifar.inputs.get(1).shape_string().getString());
        assertEquals(2, cifar.net.num_inputs());
        assertEquals(caffe.TEST, cifar.net.phase());
    }

    @Test
    void blobsNeverWrittenHoldZerosAndGradientsAccumulate() {
        Cifar cifar = new Cifar();
        for (int calls = 1; calls <= 3; calls++) {
            assertEquals(Math.log(Cifar.CLASSES), cifar.forwardBackward(), 1e-5);
            // Every class has the probability 0.1, and every label is 0.
            float[] expected = new float[Cifar.CLASSES];
            Arrays.fill(expected, 0.1f * calls);
            expected[0] -= calls;
            assertArrayEquals(expected, Checks.read(cifar.net.layer_by_name("ip2").blobs().get(1).cpu_diff()), 1e-5f);
        }
        assertEquals(Device.cpu(), Placement.device(cifar.net));
    }

    @Test
    void lossAndAccuracyFollowFromTheProbabilitiesOfEachNewBatch() {
        Cifar cifar = new Cifar();
        for (int seed = 1; seed <= 2; seed++) {
            float loss = cifar.fill(seed).forwardBackward();
            float[] probabilities = cifar.blob("prob");
            float[] labels = Checks.read(cifar.inputs.get(1).cpu_data());
            double expectedLoss = 0;
            double expectedAccuracy = 0;
            for (int item = 0; item < Cifar.BATCH; item++) {
                int row = item * Cifar.CLASSES;
                float right = probabilities[row + (int) labels[item]];
                expectedLoss -= Math.log(right) / Cifar.BATCH;
                boolean best = IntStream.range(row, row + Cifar.CLASSES).allMatch(i -> probabilities[i] <= right);
                expectedAccuracy += best ? 1.0 / Cifar.BATCH : 0;
            }
            assertEquals(expectedLoss, loss, 1e-5);
            assertArrayEquals(new float[] {loss}, cifar.blob("loss"), 1e-6f);
            assertEquals(expectedAccuracy, cifar.blob("accuracy")[0], 1e-6);
            assertArrayEquals(Checks.read(cifar.inputs.get(0).cpu_data()), cifar.blob("data"));
            assertEquals(loss, cifar.net.ForwardBackward(new FloatBlobVector()), 1e-6, "nothing is copied");
        }
    }

    @Test
    void realCaffeGetsTheSameLossAndGradients(@TempDir Path folder) throws Exception {
        Checks.realCaffe();
        Cifar cifar = new Cifar().fillFromFewImages(1);
        float loss = cifar.forwardBackward();
        NetParameter weights = new NetParameter();
        cifar.net.ToProto(weights);
        String weightsFile = folder.resolve("cifar.caffemodel").toString();
        caffe.WriteProtoToBinaryFile(weights, weightsFile);
        ByteBuffer batch = ByteBuffer.allocate((cifar.inputs.get(0).count() + Cifar.BATCH) * Float.BYTES);
        batch.asFloatBuffer().put(cifar.blob("data")).put(cifar.blob("label"));
        Path batchFile = Files.write(folder.resolve("batch"), batch.array());

        FloatBuffer expected =
            FloatBuffer.wrap(Child.askRealCaffe("gradients", Cifar.PROTOTXT, weightsFile, batchFile.toString()));
        assertEquals(expected.get(), loss, 1e-5);
        for (float[] gradient : cifar.gradients()) {
            float[] theirs = new float[gradient.length];
            expected.get(theirs);
            assertClose(theirs, gradient, 1e-3, "the gradient of " + gradient.length + " weights");
        }
        assertFalse(expected.hasRemaining());
    }

    @Test
    void theScalaProgramRunsWithoutJavaCppsNativeLibrary() throws Exception {
        String plainJars = Stream.of(System.getProperty("java.class.path").split(File.pathSeparator))
            .filter(jar -> !jar.endsWith("-linux-x86_64.jar"))
            .collect(Collectors.joining(File.pathSeparator));
        Child child = Child.succeed(Child.jvm("-cp", plainJars, "org.ferrocaffe.examples.CifarForwardBackward", "cpu"));
        assertTrue(child.out.matches("(?s).*ran on CPU.*loss 2\\.30.*resident inputs +\\d+\\.\\d+ ms.*"), child.out);
    }
}
