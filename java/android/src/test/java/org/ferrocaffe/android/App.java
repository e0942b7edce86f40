package org.ferrocaffe.android;

import android.content.res.AssetManager;
import android.graphics.Bitmap;
import java.io.File;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.logging.Logger;
import org.ferrocaffe.FerrocaffeException;
import org.ferrocaffe.KernelCache;
import org.ferrocaffe.Layer;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Progress;
import org.ferrocaffe.Solver;
import org.ferrocaffe.TrainingListener;
import org.ferrocaffe.examples.PhotoNamer;

/** An app that crosses JNI in both directions, for a JVM that poses as Android. */
final class App {
    /** Its classes are the channels, and the brightest wins. */
    private static final String NET = "layer { name: 'data' type: 'Input' top: 'data' "
        + "input_param { shape { dim: [1, 3, 4, 4] } } }"
        + "layer { name: 'mean' type: 'Pooling' bottom: 'data' top: 'mean' "
        + "pooling_param { pool: AVE global_pooling: true } }"
        + "layer { name: 'scale' type: 'Scale' bottom: 'mean' top: 'scale' }"
        + "layer { name: 'prob' type: 'Softmax' bottom: 'scale' top: 'prob' }";

    private App() {}

    /** Writes what the example needs. */
    static void writeAssets(Path folder) throws IOException {
        Files.createDirectories(folder);
        Files.write(folder.resolve("deploy.prototxt"), NET.getBytes(StandardCharsets.UTF_8));
        Files.write(folder.resolve("labels.txt"), "blue\ngreen\nred\n".getBytes(StandardCharsets.UTF_8));
        try (Net net = Net.parse(NET, Phase.TEST, Options.defaults())) {
            net.saveWeights(folder.resolve("weights.caffemodel"));
        }
    }

    /** Takes the folder of the assets. */
    public static void main(String[] args) {
        System.setProperty("java.vm.name", "Dalvik");
        try (PhotoNamer namer = new PhotoNamer(new AssetManager(new File(args[0])))) {
            System.out.println(namer.name(Bitmap.createBitmap(new int[] {0xffff2040}, 1, 1, Bitmap.Config.HARDWARE)));
        }
        System.out.println("cache " + KernelCache.info().folder().get());

        try {
            Net.parse("layer { type: 'Absent' }", Phase.TEST, Options.defaults());
        } catch (FerrocaffeException e) {
            System.out.println("caught " + e.getClass().getName());
        }

        // Android's handler for logcat is the root logger's, as the console's is here.
        Logger.getLogger("").getHandlers()[0].setFilter(record -> {
            System.out.println("log " + record.getLoggerName() + " " + record.getMessage());
            return false;
        });
        Layer.register("Seven", setup -> blobs -> blobs.top(0).write(new float[] {7}));
        try (Solver solver = Solver.parse("base_lr: 1 lr_policy: 'fixed' display: 1 net_param { layer { name: 'x' "
            + "type: 'Input' top: 'x' input_param { shape { dim: 1 } } } "
            + "layer { name: 'y' type: 'Seven' bottom: 'x' top: 'y' loss_weight: 1 } }", Options.defaults())) {
            solver.addListener(new TrainingListener() {
                @Override
                public void afterIteration(Progress progress) {
                    System.out.println("listener " + progress.loss());
                }
            });
            solver.step(1);
        }
    }
}
