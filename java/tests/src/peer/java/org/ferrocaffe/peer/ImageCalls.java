package org.ferrocaffe.peer;

import java.io.IOException;
import org.bytedeco.caffe.Datum;
import org.bytedeco.caffe.FloatBlob;
import org.bytedeco.caffe.FloatBlobVector;
import org.bytedeco.caffe.FloatDataTransformer;
import org.bytedeco.caffe.FloatLayerRegistry;
import org.bytedeco.caffe.FloatMemoryDataLayer;
import org.bytedeco.caffe.LayerParameter;
import org.bytedeco.caffe.TransformationParameter;
import org.bytedeco.caffe.global.caffe;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.opencv.opencv_core.Mat;
import org.bytedeco.opencv.opencv_core.MatVector;
import org.bytedeco.opencv.opencv_core.Rect;

/** The members that take or give OpenCV's images. */
final class ImageCalls {
    private static final int CV_8UC3 = 16;

    private ImageCalls() {}

    /** A part of a larger one, so that its rows have gaps between them. */
    private static Mat image(int height, int width) {
        Mat whole = new Mat(height + 1, width + 2, CV_8UC3);
        byte[] pixels = new byte[3 * (height + 1) * (width + 2)];
        Calls.RANDOM.nextBytes(pixels);
        whole.data().put(pixels);
        return new Mat(whole, new Rect(1, 1, width, height));
    }

    private static void print(String what, Mat image) {
        Datum datum = new Datum();
        datum.set_label(7);
        caffe.CVMatToDatum(image, datum);
        Calls.print(what, image.rows(), image.cols(), image.type(), datum.SerializeAsString().getStringBytes());
    }

    static void run() throws IOException {
        String transformation = "crop_size: 2 mean_value: [1, 20, 100] scale: 0.25";
        FloatDataTransformer transformer =
            new FloatDataTransformer(Calls.parse(transformation, new TransformationParameter()), caffe.TEST);
        FloatMemoryDataLayer layer = new FloatMemoryDataLayer(FloatLayerRegistry.CreateLayer(Calls.parse(
            "type: 'MemoryData' phase: TEST transform_param {" + transformation + "}"
            + "memory_data_param { batch_size: 2 channels: 3 height: 2 width: 2 }", new LayerParameter())));
        FloatBlobVector tops = new FloatBlobVector(new FloatBlob(), new FloatBlob());
        layer.SetUp(new FloatBlobVector(), tops);
        for (int round = 0; round < Calls.ROUNDS; round++) {
            Mat image = image(Calls.between(2, 5), Calls.between(2, 5));
            MatVector images = new MatVector(image, image(Calls.between(2, 5), 4));
            print("Mat", image);
            FloatBlob one = new FloatBlob(transformer.InferBlobShape(image));
            transformer.Transform(image, one);
            Calls.printData("Mat", one);
            FloatBlob two = new FloatBlob(transformer.InferBlobShape(images));
            transformer.Transform(images, two);
            Calls.printData("MatVector", two);
            layer.AddMatVector(images, new IntPointer(round, 9));
            layer.Forward(new FloatBlobVector(), tops);
            Calls.printData("AddMatVector", tops.get(0));
            Calls.printFloats("labels", tops.get(1).cpu_data(), 2);
        }
        String photo = "tests/data/inputs/images/a.png";
        Datum encoded = new Datum();
        caffe.ReadFileToDatum(photo + "\0", encoded);
        print("read", caffe.ReadImageToCVMat(photo));
        print("decoded", caffe.DecodeDatumToCVMatNative(encoded));
        Calls.print("missing", caffe.ReadImageToCVMat("missing.png").empty());
    }
}
