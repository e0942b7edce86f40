package org.ferrocaffe.examples;

import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import org.ferrocaffe.Model;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Tensor;

/** Prints the five likeliest classes of an image, for a model with ImageNet's mean colour. */
public final class Classify {
    private Classify() {}

    public static void main(String[] args) {
        if (args.length != 3) {
            System.err.println("usage: Classify DEPLOY.prototxt WEIGHTS.caffemodel IMAGE");
            System.exit(2);
        }
        Path prototxt = Paths.get(args[0]);
        Path caffemodel = Paths.get(args[1]);
        Path photo = Paths.get(args[2]);

        try (Model model = Model.load(prototxt, caffemodel); Predictor predictor = model.newPredictor()) {
            Tensor image = model.preprocessing().withMean(104, 117, 123).apply(photo);
            int[] classes = predictor.predict(image).top(5);
            System.out.println(Arrays.toString(classes));
        }
    }
}
