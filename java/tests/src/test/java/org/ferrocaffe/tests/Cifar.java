package org.ferrocaffe.tests;

import java.util.List;
import java.util.Random;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatBlobVector;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.NetParameter;

/** cifar10_quick with top-level inputs, built as the Scala example builds it. */
final class Cifar {
    static final String PROTOTXT = "examples/models/cifar10_quick.prototxt";
    static final int BATCH = 100;
    static final int CLASSES = 10;

    final NetParameter param = new NetParameter();
    final FloatNet net;
    final FloatBlobVector inputs;

    /** Every instance has the same weights. */
    Cifar() {
        caffe.ReadProtoFromTextFileOrDie(PROTOTXT, param);
        Caffe.set_random_seed(1);
        net = new FloatNet(param);
        inputs = new FloatBlobVector(param.input_size());
        for (int i = 0; i < param.input_size(); i++) {
            int[] shape = new int[param.input_shape(i).dim_size()];
            for (int j = 0; j < shape.length; j++) {
                shape[j] = (int) param.input_shape(i).dim(j);
            }
            inputs.put(i, new FloatBlob(shape));
        }
    }

    /** Writes random images, at the scale of pixels, and labels. */
    Cifar fill(long seed) {
        Random random = new Random(seed);
        FloatPointer data = inputs.get(0).mutable_cpu_data();
        for (long i = 0; i < data.limit(); i++) {
            data.put(i, 60 * (float) random.nextGaussian());
        }
        FloatPointer labels = inputs.get(1).mutable_cpu_data();
        for (long i = 0; i < BATCH; i++) {
            labels.put(i, random.nextInt(CLASSES));
        }
        return this;
    }

    /**
     * Writes a random choice from a few fixed images, and random labels. Among hundreds of images, rounding would tip
     * some ReLU or maximum in one program and not in another, which alone moves a gradient by a thousandth.
     */
    Cifar fillFromFewImages(long seed) {
        Random pixels = new Random(0);
        Random choices = new Random(seed);
        float[][] images = new float[3][inputs.get(0).count() / BATCH];
        for (float[] image : images) {
            for (int i = 0; i < image.length; i++) {
                image[i] = 60 * (float) pixels.nextGaussian();
            }
        }
        fill(seed);
        for (int item = 0; item < BATCH; item++) {
            float[] image = images[choices.nextInt(images.length)];
            inputs.get(0).mutable_cpu_data().position((long) item * image.length).put(image);
        }
        return this;
    }

    float forwardBackward() {
        return net.ForwardBackward(inputs);
    }

    float[] blob(String name) {
        return Checks.read(net.blob_by_name(name).cpu_data());
    }

    List<float[]> gradients() {
        return Stream.of(net.params().get()).map(blob -> Checks.read(blob.cpu_diff())).collect(Collectors.toList());
    }
}
