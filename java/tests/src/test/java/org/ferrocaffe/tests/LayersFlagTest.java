package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.net.URISyntaxException;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import org.ferrocaffe.Layer;
import org.ferrocaffe.examples.Gain;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** {@code java -jar} with layers from another JAR. */
class LayersFlagTest {
    private static final String GAIN = "Gain=" + Gain.class.getName();

    @TempDir
    Path folder;

    private static String placeOf(Class<?> type) throws URISyntaxException {
        return Paths.get(type.getProtectionDomain().getCodeSource().getLocation().toURI()).toString();
    }

    /** The loss is half the square of the gain, which each step halves. */
    private Child train(String gain, String... flag) throws Exception {
        Path solver = Checks.write(folder.resolve("solver.prototxt"), "base_lr: 0.5 lr_policy: 'fixed' max_iter: 2 "
            + "display: 1 snapshot_after_train: false net_param { layer { name: 'in' type: 'DummyData' top: 'one' "
            + "top: 'zero' dummy_data_param { shape { dim: 1 } data_filler { value: 1 } data_filler { value: 0 } } } "
            + "layer { name: 'gain' type: 'Gain' bottom: 'one' top: 'y' python_param { param_str: '" + gain + "' } } "
            + "layer { name: 'loss' type: 'EuclideanLoss' bottom: 'y' bottom: 'zero' top: 'loss' } }");
        ProcessBuilder command = new ProcessBuilder(Child.jvm().command().get(0), "-jar", placeOf(Layer.class),
            "train", "-solver", solver.toString());
        command.command().addAll(Arrays.asList(flag));
        return Child.run(command);
    }

    private static void assertFails(Child child, String... facts) {
        assertEquals(1, child.status, child.err);
        Checks.assertNames(child.err, facts);
    }

    @Test
    void aLayerTrainsAndItsExceptionIsShown() throws Exception {
        Child child = train("8", "-layers", placeOf(Gain.class) + "," + GAIN);
        assertEquals(0, child.status, child.err);
        Checks.assertNames(child.err, "loss = 32", "Iteration 2, loss = 2\n");
        assertFails(train("eight", "--layers=" + GAIN, "-layers", placeOf(Gain.class)), "NumberFormatException",
            "layer 'gain' (Gain)");
    }

    @Test
    void aMistakeNamesItsCause() throws Exception {
        assertFails(train("8", "-layers", GAIN), Gain.class.getName(), "list its JARs");
        assertFails(train("8", "-layers", "absent.jar," + GAIN), "absent.jar");
        assertFails(train("8", "-layers", "Gain=java.lang.String"), "must implement org.ferrocaffe.Layer");
        assertFails(train("8", "-layers"), "needs a value");
        Checks.assertNames(train("8", "--help").out, "-solver", "-layers JAR,TYPE=CLASS");
    }
}
