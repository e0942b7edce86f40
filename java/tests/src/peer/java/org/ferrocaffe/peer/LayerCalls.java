package org.ferrocaffe.peer;

import java.io.IOException;
import java.util.Arrays;
import java.util.List;
import org.bytedeco.caffe.BoolVector;
import org.bytedeco.caffe.Datum;
import org.bytedeco.caffe.DatumVector;
import org.bytedeco.caffe.FloatBlob;
import org.bytedeco.caffe.FloatBlobVector;
import org.bytedeco.caffe.FloatDataTransformer;
import org.bytedeco.caffe.FloatLayer;
import org.bytedeco.caffe.FloatLayerRegistry;
import org.bytedeco.caffe.LayerParameter;
import org.bytedeco.caffe.TransformationParameter;
import org.bytedeco.caffe.global.caffe;
import org.bytedeco.javacpp.BytePointer;

/** Layers that belong to no net. */
final class LayerCalls {
    private static final String TYPES = "AbsVal Accuracy ArgMax BNLL BatchNorm BatchReindex Bias Concat "
        + "ContrastiveLoss Convolution Crop Deconvolution Dropout DummyData ELU Eltwise Embed EuclideanLoss Exp Filter "
        + "Flatten HDF5Data HingeLoss Im2col ImageData InfogainLoss InnerProduct Input LRN LSTM LSTMUnit Log MVN "
        + "MemoryData MultinomialLogisticLoss PReLU Parameter Pooling Power RNN ReLU Reduction Reshape SPP Scale "
        + "Sigmoid SigmoidCrossEntropyLoss Silence Slice Softmax SoftmaxWithLoss Split TanH Threshold Tile WindowData";

    /** The numbers of bottoms and tops, where 0 tops means in place, and the definition. */
    private static final String[] SAMPLES = {
        "1 1 type: 'Convolution' convolution_param { num_output: 2 kernel_size: 2 pad: 1 }",
        "1 1 type: 'InnerProduct' inner_product_param { num_output: 3 }",
        "1 1 type: 'Pooling' pooling_param { kernel_size: 2 stride: 2 }",
        "1 1 type: 'LRN' lrn_param { local_size: 3 }",
        "1 1 type: 'BatchNorm'",
        "1 1 type: 'Softmax'",
        "1 1 type: 'Flatten'",
        "1 1 type: 'Dropout' phase: TEST",
        "1 0 type: 'ReLU'",
        "1 0 type: 'Sigmoid'",
        "1 0 type: 'PReLU'",
        "1 2 type: 'Split'",
        "2 1 type: 'Eltwise' eltwise_param { operation: MAX }",
        "2 1 type: 'Concat'",
        "2 1 type: 'EuclideanLoss' loss_weight: 0.5",
        "2 1 type: 'SoftmaxWithLoss'",
    };

    private LayerCalls() {}

    static void describeTypes() throws IOException {
        List<String> known = Calls.texts(FloatLayerRegistry.LayerTypeList());
        for (String type : TYPES.split(" ")) {
            for (String more : new String[] {"", "pooling_param { pool: AVE }"}) {
                FloatLayer layer = create("type: '" + type + "' " + more);
                Calls.print(Calls.text(layer.type()), known.contains(type), layer.ExactNumBottomBlobs(),
                    layer.MinBottomBlobs(), layer.MaxBottomBlobs(), layer.ExactNumTopBlobs(), layer.MinTopBlobs(),
                    layer.MaxTopBlobs(), layer.EqualNumBottomTopBlobs(), layer.AutoTopBlobs(), layer.blobs().size(),
                    layer.AllowForceBackward(0), layer.AllowForceBackward(1), layer.AllowForceBackward(2));
            }
        }
    }

    private static FloatLayer create(String definition) throws IOException {
        return FloatLayerRegistry.CreateLayer(Calls.parse(definition, new LayerParameter()));
    }

    static void run() throws IOException {
        for (String sample : SAMPLES) {
            String[] parts = sample.split(" ", 3);
            run(create(parts[2]), Integer.parseInt(parts[0]), Integer.parseInt(parts[1]));
        }
        transform();
    }

    private static void run(FloatLayer layer, int bottomCount, int topCount) {
        String type = Calls.text(layer.type());
        boolean hasLabels = "SoftmaxWithLoss".equals(type);
        FloatBlobVector bottoms = new FloatBlobVector();
        FloatBlobVector tops = new FloatBlobVector();
        BoolVector propagateDown = new BoolVector();
        int channels = Calls.between(2, 3);
        for (int i = 0; i < bottomCount; i++) {
            bottoms.push_back(new FloatBlob(2, i == 1 && hasLabels ? 1 : channels, 3, 2));
            propagateDown.push_back(i == 0 || !hasLabels && Calls.RANDOM.nextBoolean());
        }
        for (int i = 0; i < Math.max(1, topCount); i++) {
            tops.push_back(topCount == 0 ? bottoms.get(0) : new FloatBlob());
        }
        layer.SetUp(bottoms, tops);
        Calls.print(type + " set up", Calls.ints(tops.get(0).shape()), layer.blobs().size(), layer.loss(0));
        Arrays.stream(layer.blobs().get()).forEach(Calls::fill);
        for (int pass = 0; pass < 2; pass++) {
            int batch = Calls.between(2, 3);
            for (FloatBlob bottom : bottoms.get()) {
                bottom.Reshape(batch, bottom.channels(), 3, 2);
                Calls.fill(bottom);
            }
            if (hasLabels) {
                Calls.fillLabels(bottoms.get(1), channels);
            }
            Calls.printFloats(type + " loss", layer.Forward(bottoms, tops));
            for (FloatBlob top : tops.get()) {
                Calls.printData(type + " top", top);
                if (layer.loss(0) == 0) {
                    top.mutable_cpu_diff().put(Calls.floats(top.count()));
                }
            }
            layer.Backward(tops, propagateDown, bottoms);
            for (int i = 0; i < bottomCount; i++) {
                if (propagateDown.get(i)) {
                    Calls.printDiff(type + " bottom", bottoms.get(i));
                }
            }
        }
        LayerParameter stored = new LayerParameter();
        layer.ToProto(stored, true);
        for (int i = 0; i < stored.blobs_size(); i++) {
            FloatBlob weights = new FloatBlob();
            weights.FromProto(stored.blobs(i));
            Calls.printData(type + " weights", weights);
            Calls.printDiff(type + " weights", weights);
        }
    }

    private static void transform() throws IOException {
        Datum datum = new Datum();
        datum.set_channels(2);
        datum.set_height(Calls.between(2, 5));
        datum.set_width(Calls.between(2, 5));
        byte[] pixels = new byte[2 * datum.height() * datum.width()];
        Calls.RANDOM.nextBytes(pixels);
        datum.set_data(new BytePointer(pixels), pixels.length);
        FloatDataTransformer transformer = new FloatDataTransformer(
            Calls.parse("crop_size: 2 mean_value: [9, 99] scale: 0.5", new TransformationParameter()), caffe.TEST);
        FloatBlob blob = new FloatBlob(transformer.InferBlobShape(datum));
        transformer.Transform(datum, blob);
        Calls.printData("datum", blob);
        Calls.print("datums", Calls.ints(transformer.InferBlobShape(new DatumVector(datum, datum, datum))));
    }
}
