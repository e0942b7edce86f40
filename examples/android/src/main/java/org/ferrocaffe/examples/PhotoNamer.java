package org.ferrocaffe.examples;

import android.content.res.AssetManager;
import android.graphics.Bitmap;
import java.util.Locale;
import java.util.stream.Collectors;
import org.ferrocaffe.Classifier;
import org.ferrocaffe.Model;
import org.ferrocaffe.android.Assets;
import org.ferrocaffe.android.Bitmaps;

/** Names what a photo shows, with a model in the app's assets that has ImageNet's mean colour. */
public final class PhotoNamer implements AutoCloseable {
    private final Classifier classifier;

    public PhotoNamer(AssetManager manager) {
        Assets assets = Assets.of(manager);
        try (Model model = assets.model("deploy.prototxt", "weights.caffemodel")) {
            classifier = new Classifier(
                model, model.preprocessing().withMean(104, 117, 123), assets.labels("labels.txt"));
        }
    }

    /** Returns a line for each of the three likeliest classes. */
    public String name(Bitmap bitmap) {
        return classifier.classify(Bitmaps.photo(bitmap), 3).stream()
            .map(guess -> String.format(Locale.ROOT, "%s %.0f%%", guess.label(), 100 * guess.score()))
            .collect(Collectors.joining("\n"));
    }

    @Override
    public void close() {
        classifier.close();
    }
}
