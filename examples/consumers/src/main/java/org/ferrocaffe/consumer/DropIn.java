package org.ferrocaffe.consumer;

import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.FloatNet;

/** Runs a net of ten classes forward and backward through JavaCPP's layout, and checks its loss. */
public final class DropIn {
    private DropIn() {}

    public static void main(String[] args) {
        try (FloatNet net = new FloatNet(args[0], caffe.TRAIN)) {
            float loss = net.ForwardBackward();
            System.out.println("loss " + loss);
            // The inputs are zeros, so every class is equally likely.
            System.exit(Math.abs(loss - Math.log(10)) < 1e-3 ? 0 : 1);
        }
    }
}
