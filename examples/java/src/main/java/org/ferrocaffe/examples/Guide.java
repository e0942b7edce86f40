package org.ferrocaffe.examples;

import java.awt.image.BufferedImage;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import javax.imageio.ImageIO;
import org.ferrocaffe.Device;
import org.ferrocaffe.Evaluation;
import org.ferrocaffe.FineTuning;
import org.ferrocaffe.Layer;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Precision;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.Progress;
import org.ferrocaffe.Solver;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.TrainingListener;

/** The short examples of docs/java-api.md. They expect a model with the blobs data, fc1 and prob. */
public final class Guide {
    private Guide() {}

    public static Options chooseDevice() {
        Device device = Device.gpuCount() > 0 ? Device.gpu(0) : Device.cpu();
        Options options = Options.defaults().withDevice(device).withPrecision(Precision.FP32);
        return options;
    }

    public static Model loadFromStreams(Path prototxt, Path caffemodel, Options options) throws IOException {
        try (InputStream definition = Files.newInputStream(prototxt);
                InputStream weights = Files.newInputStream(caffemodel)) {
            return Model.load(definition, weights, options);
        }
    }

    /** That of docs/finetuning.md, for an ImageNet model. */
    public static void fineTune(Path prototxt, Path caffemodel, Path photos, Path folder) {
        Preprocessing imageNet = Preprocessing.of(3, 224, 224).withMean(104, 117, 123);
        Evaluation heldOut = FineTuning.of(prototxt, caffemodel, imageNet).withMirror().run(photos, folder).get();
        System.out.println(heldOut.accuracy());
    }

    public static float[] features(Predictor predictor, float[] pixels) {
        Map<String, Tensor> inputs = Collections.singletonMap("data", Tensor.of(pixels, 1, 3, 8, 8));
        Map<String, Tensor> outputs = predictor.predict(inputs, "prob", "fc1");
        float[] features = outputs.get("fc1").toArray();
        return features;
    }

    public static FloatBuffer intoBuffer(Predictor predictor, Map<String, Tensor> inputs) {
        FloatBuffer scores = ByteBuffer.allocateDirect(5 * Float.BYTES).order(ByteOrder.nativeOrder()).asFloatBuffer();
        predictor.predictInto(inputs, Collections.singletonMap("prob", scores));
        return scores;
    }

    public static List<Tensor> inParallel(Model model, List<List<Tensor>> groups) {
        List<Tensor> results = groups.parallelStream().map(images -> {
            try (Predictor predictor = model.newPredictor()) {
                return predictor.predict(Tensor.concat(images));
            }
        }).collect(Collectors.toList());
        return results;
    }

    public static Tensor fromBufferedImage(Path photo) throws IOException {
        Preprocessing imageNet = Preprocessing.of(3, 224, 224).withResize(256, 256).withMean(104, 117, 123);
        BufferedImage decoded = ImageIO.read(photo.toFile());
        Tensor image = imageNet.apply(decoded);
        return image;
    }

    public static Path train(Path prototxt, Options options, float[] batch) {
        try (Solver solver = Solver.load(prototxt, options)) {
            solver.addListener(new TrainingListener() {
                @Override
                public void beforeIteration(int iteration) {
                    solver.net().blob("x").write(batch);
                }

                @Override
                public void afterIteration(Progress progress) {
                    if (progress.smoothedLoss() < 0.01) {
                        solver.cancel();
                    }
                }
            });
            solver.step(10_000);
            return solver.snapshot();
        }
    }

    public static float[] useGain(Options options) {
        Layer.register("Gain", Gain::new);
        String definition = "input: 'x' input_shape { dim: 2 }"
            + "layer { name: 'gain' type: 'Gain' bottom: 'x' top: 'y' python_param { param_str: '3' } }";
        try (Net net = Net.parse(definition, Phase.TEST, options)) {
            net.blob("x").write(new float[] {1, 2});
            net.forward();
            return net.blob("y").read(); // 3, 6
        }
    }
}
