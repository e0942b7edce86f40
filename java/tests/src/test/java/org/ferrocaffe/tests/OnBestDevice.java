package org.ferrocaffe.tests;

import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.ferrocaffe.Device;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;

/** Its tests run on a GPU if there is one, and else on the CPU. */
abstract class OnBestDevice {
    static Device choose() {
        boolean gpu = Caffe.CheckDevice(0) || "1".equals(System.getenv("FERROCAFFE_REQUIRE_GPU"));
        Caffe.set_mode(gpu ? Caffe.GPU : Caffe.CPU);
        return gpu ? Device.gpu(0) : Device.cpu();
    }

    /** Whether GPU 0, which must exist, is OpenCL's. That has neither TF32 nor bf16, and no pointers. */
    static boolean isOpenCl() {
        return Device.gpu(0).describe().contains("(OpenCL");
    }

    static FloatNet netOf(String prototxt) {
        return new FloatNet(Line.parse(prototxt, new NetParameter()));
    }

    @BeforeEach
    void chooseTheDevice() {
        choose();
    }

    @AfterEach
    void returnToTheCpu() {
        Caffe.set_mode(Caffe.CPU);
    }
}
