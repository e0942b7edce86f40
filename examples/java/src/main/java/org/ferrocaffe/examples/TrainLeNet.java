package org.ferrocaffe.examples;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Locale;
import org.ferrocaffe.Device;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Solver;

/** Trains LeNet on Fashion-MNIST, on a GPU if there is one. Run it from the folder that holds {@code examples/}. */
public final class TrainLeNet {
    private static final Path NET = Paths.get("examples/models/lenet.prototxt");
    private static final Path SOLVER = Paths.get("examples/models/lenet_solver.prototxt");
    private static final int ITERATIONS = 10_000;
    private static final int TEST_INTERVAL = 500;

    private TrainLeNet() {}

    public static void main(String[] args) throws IOException {
        if (args.length < 2 || args.length > 3 || args.length == 3 && !args[2].matches("[1-9]\\d{0,8}")) {
            System.err.println("usage: TrainLeNet DATA_FOLDER OUTPUT.caffemodel [ITERATIONS]");
            System.exit(2);
        }
        FashionMnist trainingSet = new FashionMnist(Paths.get(args[0]), "train");
        FashionMnist testSet = new FashionMnist(Paths.get(args[0]), "t10k");
        Path weights = Paths.get(args[1]).toAbsolutePath();
        Files.createDirectories(weights.getParent());
        int iterations = args.length == 3 ? Integer.parseInt(args[2]) : ITERATIONS;

        Options options = Options.defaults().withDevice(chooseDevice());
        long start = System.nanoTime();
        try (Solver solver = Solver.load(SOLVER, options); Net testNet = Net.load(NET, Phase.TEST, options)) {
            Net net = solver.net();
            testNet.shareWeightsWith(net);
            print("Training LeNet on %d images: %s, in %s", trainingSet.size(), net.device().describe(),
                net.precision());

            double accuracy = 0;
            while (solver.iteration() < iterations) {
                double loss = train(solver, trainingSet, Math.min(TEST_INTERVAL, iterations - solver.iteration()));
                accuracy = test(testNet, testSet);
                print("iteration %5d of %d   loss %.4f   test accuracy %.4f   %6.1f s", solver.iteration(),
                    iterations, loss, accuracy, (System.nanoTime() - start) / 1e9);
            }
            net.saveWeights(weights);
            print("Saved %s", weights);
            print("accuracy %.4f", accuracy);
        }
    }

    private static Device chooseDevice() {
        try {
            Device.gpu(0).describe();
            return Device.gpu(0);
        } catch (DeviceException e) {
            print("There is no usable GPU, so the CPU does the work: %s", e.getMessage());
            return Device.cpu();
        }
    }

    /** Returns the mean loss. */
    private static double train(Solver solver, FashionMnist data, int iterations) {
        double sum = 0;
        for (int i = 0; i < iterations; i++) {
            data.feed(solver.net());
            sum += solver.step(1);
        }
        return sum / iterations;
    }

    /** Returns the share of the images that the net classifies correctly. */
    private static double test(Net net, FashionMnist data) {
        int batches = data.size() / net.blob("label").size();
        double sum = 0;
        for (int i = 0; i < batches; i++) {
            data.feed(net);
            net.forward();
            sum += net.blob("accuracy").read()[0];
        }
        return sum / batches;
    }

    private static void print(String format, Object... values) {
        System.out.println(String.format(Locale.ROOT, format, values));
    }
}
