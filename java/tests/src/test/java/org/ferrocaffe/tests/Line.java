package org.ferrocaffe.tests;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.Message;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;

/** A net small enough to work out by hand: scores = W x, with two inputs, two classes and W = 0 at first. */
final class Line {
    static final String NET = "name: 'line'\n"
        + "layer { name: 'in' type: 'Input' top: 'x' top: 'label'\n"
        + "  input_param { shape { dim: 1 dim: 2 } shape { dim: 1 } } }\n"
        + "layer { name: 'scores' type: 'InnerProduct' bottom: 'x' top: 'scores'\n"
        + "  inner_product_param { num_output: 2 bias_term: false } }\n"
        + "layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: 'scores' bottom: 'label' top: 'loss' }\n";
    static final String SOLVER = "base_lr: 0.1 lr_policy: 'fixed' momentum: 0.5 net_param {" + NET + "}\n";

    static final float[] X = {1, 2};
    /** With X and the label 0, the probabilities are a half each. */
    static final float LOSS = (float) Math.log(2);
    static final float[] GRADIENT = {-0.5f, -1, 0.5f, 1};
    static final float[] WEIGHTS_AFTER_ONE_STEP = {0.05f, 0.1f, -0.05f, -0.1f};
    /** The scores are then 0.25 and -0.25. */
    static final float SECOND_LOSS = (float) Math.log(1 + Math.exp(-0.5));

    private Line() {}

    static Net net(Options options) {
        Net net = Net.parse(NET, Phase.TRAIN, options);
        net.blob("x").write(X);
        return net;
    }

    static <M extends Message> M parse(String text, M message) {
        try {
            Path file = Checks.write(Files.createTempFile("ferrocaffe", ".prototxt"), text);
            caffe.ReadProtoFromTextFileOrDie(file.toString(), message);
            Files.delete(file);
            return message;
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    static FloatNet floatNet() {
        return feed(new FloatNet(parse(NET, new NetParameter())));
    }

    static FloatNet feed(FloatNet net) {
        net.blob_by_name("x").mutable_cpu_data().put(X);
        return net;
    }
}
