package org.ferrocaffe.examples;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import org.ferrocaffe.ChannelOrder;
import org.ferrocaffe.Classification;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.Detection;
import org.ferrocaffe.Detector;
import org.ferrocaffe.Labels;
import org.ferrocaffe.Model;
import org.ferrocaffe.Outcome;
import org.ferrocaffe.Photo;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.Tensor;

/** The code of docs/opencv.md. */
public final class FromOpenCv {
    private FromOpenCv() {}

    public static float[] forward(Path prototxt, Path caffemodel, Path photo) {
        try (Model model = Model.load(prototxt, caffemodel); Predictor predictor = model.newPredictor()) {
            Tensor blob = model.preprocessing().withMean(104, 117, 123).withScale(1f / 64).apply(photo);
            float[] scores = predictor.predict(blob).toArray();
            return scores;
        }
    }

    public static Tensor namedOutput(Predictor predictor, Tensor blob) {
        Tensor features = predictor.predict(Collections.singletonMap("data", blob), "fc1").get("fc1");
        return features;
    }

    public static Map<String, Tensor> blobs(Path photo, Path other) {
        // blobFromImage(image, 1.0, new Size(320, 240), new Scalar(104, 177, 123))
        Preprocessing faces = Preprocessing.of(3, 240, 320).withMean(104, 177, 123);
        Tensor plain = faces.apply(photo);

        // blobFromImage(image, 1.0 / 128, new Size(320, 240), new Scalar(124, 117, 104), true)
        Tensor swapped = faces.withRgbOrder().withMean(124, 117, 104).withScale(1f / 128).apply(photo);

        // blobFromImage(image, 1.0, new Size(224, 224), new Scalar(104, 117, 123), false, true)
        Tensor cropped = Preprocessing.of(3, 224, 224).withMean(104, 117, 123).withCrop().apply(photo);

        // blobFromImage(imread(photo, IMREAD_GRAYSCALE), 1.0 / 255, new Size(384, 384))
        Tensor grey = Preprocessing.of(1, 384, 384).withScale(1f / 255).apply(photo);

        // blobFromImages(images, 1.0, new Size(320, 240), new Scalar(104, 177, 123))
        Tensor batch = Tensor.concat(Arrays.asList(faces.apply(photo), faces.apply(other)));

        Map<String, Tensor> blobs = new LinkedHashMap<>();
        blobs.put("mean", plain);
        blobs.put("rgb", swapped);
        blobs.put("crop", cropped);
        blobs.put("grey", grey);
        blobs.put("batch", batch);
        return blobs;
    }

    public static List<Classification> classify(Model model, Preprocessing preprocessing, Path names, Path photo) {
        try (Classifier classifier = new Classifier(model, preprocessing, Labels.read(names))) {
            List<Classification> best = classifier.classify(photo, 3);
            return best;
        }
    }

    public static List<Detection> detect(Model model, Path photo, Path picture) throws IOException {
        Preprocessing preprocessing = model.preprocessing().withScale(1f / 255);
        try (Detector detector = new Detector(model, preprocessing, Arrays.asList("background", "QR code"))) {
            List<Detection> codes = detector.detect(photo, 0.5f);
            Files.write(picture, Detector.draw(Files.readAllBytes(photo), codes, "jpg"));
            return codes;
        }
    }

    public static List<String> classifyAll(Classifier classifier, List<Path> files) {
        List<String> lines = new ArrayList<>();
        List<Photo> photos = files.stream().map(Photo::of).collect(Collectors.toList());
        for (Outcome<Classification> outcome : classifier.classify(photos, 1)) {
            lines.add(outcome.failure() == null ? outcome.get().get(0).label() : outcome.failure().getMessage());
        }
        return lines;
    }

    public static List<Detection> detectIn(Detector detector, ByteBuffer pixels, int height, int width, int stride) {
        Photo frame = Photo.of(pixels, height, width, stride, ChannelOrder.BGR);
        List<Detection> found = detector.detect(frame, 0.5f);
        return found;
    }
}
