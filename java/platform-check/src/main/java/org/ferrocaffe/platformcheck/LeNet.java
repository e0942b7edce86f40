package org.ferrocaffe.platformcheck;

import static org.ferrocaffe.platformcheck.Main.require;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Random;
import org.ferrocaffe.Blob;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Options;
import org.ferrocaffe.Solver;

/** Trains the example's LeNet on one batch, which is small for an emulator's sake: a bar at each class's height. */
final class LeNet {
    private static final int BATCH = 4;
    private static final int SIDE = 28;
    private static final int STEPS = 12;

    private final Path definition;

    LeNet(Path checkout) {
        definition = checkout.resolve("examples/models/lenet.prototxt");
    }

    void learns(Path folder) throws IOException {
        try (Solver solver = solverIn(folder)) {
            float first = solver.step(1);
            float last = solver.step(STEPS - 1);
            require(first > 1.5 && last < 0.3, "the loss went from " + first + " to " + last);
        }
    }

    void resumes(Path folder) throws IOException {
        Path state;
        float expected;
        try (Solver solver = solverIn(folder)) {
            solver.step(1);
            solver.snapshot();
            // The second replaces the first.
            state = solver.snapshot();
            expected = solver.step(2);
        }
        String[] names = folder.toFile().list();
        require(names.length == 4 && Files.isSameFile(folder.resolve("lenet_iter_1.solverstate"), state),
            state + " was written, and the folder has " + Arrays.toString(names));
        try (Solver solver = solverIn(folder)) {
            solver.restore(state);
            float loss = solver.step(2);
            require(solver.iteration() == 3 && loss == expected, "the loss is " + loss + " instead of " + expected);
            try {
                solver.restore(folder.resolve("absent.solverstate"));
                throw new AssertionError("a file that is absent was restored");
            } catch (FileException e) {
                require(e.getMessage().contains(folder.toString()), "the folder is not named in: " + e.getMessage());
            }
        }
    }

    private Solver solverIn(Path folder) throws IOException {
        Path net = Files.write(folder.resolve("net.prototxt"), Files.readAllBytes(definition));
        String text = "net: " + quote(net) + " snapshot_prefix: " + quote(folder.resolve("lenet"))
            + " base_lr: 0.01 lr_policy: 'fixed' momentum: 0.9 random_seed: 1";
        Path file = Files.write(folder.resolve("solver.prototxt"), text.getBytes(StandardCharsets.UTF_8));
        Solver solver = Solver.load(file, Options.defaults());

        Random random = new Random(1);
        float[] pixels = new float[BATCH * SIDE * SIDE];
        float[] labels = new float[BATCH];
        for (int i = 0; i < pixels.length; i++) {
            int image = i / (SIDE * SIDE);
            labels[image] = image;
            pixels[i] = (i / SIDE % SIDE / (SIDE / BATCH) == image ? 0.9f : 0) + random.nextFloat() / 10;
        }
        fill(solver.net().blob("data"), pixels, BATCH, 1, SIDE, SIDE);
        fill(solver.net().blob("label"), labels, BATCH);
        return solver;
    }

    private static void fill(Blob blob, float[] values, int... shape) {
        blob.reshape(shape);
        blob.write(values);
    }

    private static String quote(Path path) {
        return '"' + path.toString().replace("\\", "\\\\") + '"';
    }
}
