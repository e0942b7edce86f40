package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertClose;
import static org.ferrocaffe.tests.Checks.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.lang.ref.WeakReference;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.Layer;
import org.ferrocaffe.LayerBlobs;
import org.ferrocaffe.LayerSetup;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.Solver;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.examples.Gain;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Layers written in Java and Scala. */
class JavaLayerTest {
    private static final String INPUT = "force_backward: true input: 'x' input_shape { dim: 1 dim: 2 }\n";

    /** Half the sum of the squares. */
    private static final class Energy implements Layer {
        Energy(LayerSetup setup) {
            setup.markAsLoss();
        }

        @Override
        public void reshape(LayerBlobs blobs) {
            blobs.top(0).reshape();
        }

        @Override
        public void forward(LayerBlobs blobs) {
            float[] x = blobs.bottom(0).read();
            blobs.top(0).write(new float[] {(x[0] * x[0] + x[1] * x[1]) / 2});
        }

        @Override
        public void backward(LayerBlobs blobs) {
            float[] x = blobs.bottom(0).read();
            float weight = blobs.top(0).readGradient()[0];
            blobs.bottom(0).writeGradient(new float[] {weight * x[0], weight * x[1]});
        }
    }

    @BeforeAll
    static void register() {
        Layer.register("Gain", Gain::new);
        Layer.register("Energy", Energy::new);
    }

    private static Net net(Place place, String layers) {
        Net net = Net.parse(INPUT + layers, Phase.TRAIN, place.options());
        net.blob("x").write(Line.X);
        return net;
    }

    private static String layer(String type, String bottom, String top, String more) {
        return "layer { name: '" + top + "' type: '" + type + "' bottom: '" + bottom + "' top: '" + top + "' " + more
            + " }\n";
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void aJavaLayerTrainsLikeTheBuiltInOneBetweenOtherLayers(Place place) {
        String[] gains = {
            layer("Gain", "hidden", "gain", "python_param { param_str: '1.5' }"),
            layer("Scale", "hidden", "gain", "scale_param { num_axes: 0 filler { value: 1.5 } }"),
        };
        List<float[]> results = new ArrayList<>();
        for (String gain : gains) {
            String definition = "base_lr: 0.1 lr_policy: 'fixed' momentum: 0.9 iter_size: 2 net_param {" + INPUT
                + layer("InnerProduct", "x", "hidden",
                    "inner_product_param { num_output: 3 weight_filler { value: 0.1 } }")
                + gain + layer("TanH", "gain", "tanh", "") + layer("Reduction", "tanh", "loss", "loss_weight: 1") + "}";
            try (Solver solver = Solver.parse(definition, place.options())) {
                Net net = solver.net();
                net.blob("x").write(Line.X);
                float loss = solver.step(4);
                results.add(new float[] {
                    loss, net.parameters("gain").get(0).read()[0], net.parameters("hidden").get(0).read()[1],
                });
            }
        }
        assertNotEquals(1.5f, results.get(1)[1]);
        assertClose(results.get(1), results.get(0), 1e-5, "loss, gain and weight");
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void aLossLayerSeesItsWeight(Place place) {
        try (Net net = net(place, layer("Energy", "x", "one", "") + layer("Energy", "x", "two", "loss_weight: 2"))) {
            assertEquals(7.5, net.forwardBackward(), 1e-6);
            assertArrayEquals(new float[] {3, 6}, net.blob("x").readGradient());
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void predictorsShareItsSavedParameterAndFollowTheInputsShape(Place place) {
        String gain = layer("Gain", "x", "y", "python_param { param_str: '1' }");
        try (Net net = net(place, gain)) {
            net.parameters("y").get(0).write(new float[] {4});
            byte[] definition = (INPUT + gain).getBytes(StandardCharsets.UTF_8);
            try (Model model = Model.load(definition, net.weightsAsBytes(), place.options())) {
                IntStream.rangeClosed(1, 8).parallel().forEach(length -> {
                    float[] values = new float[length];
                    values[length - 1] = length;
                    try (Predictor predictor = model.newPredictor()) {
                        assertEquals(4 * length, predictor.predict(Tensor.of(values, length)).toArray()[length - 1]);
                    }
                });
            }
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void aScalaLayerRunsBothWays(Place place) throws Exception {
        Class.forName("org.ferrocaffe.examples.Square").getMethod("register").invoke(null);
        try (Net net = net(place, layer("Square", "x", "y", "") + layer("Energy", "y", "loss", ""))) {
            assertEquals(8.5, Checks.onNewThread(256 << 10, net::forwardBackward), 1e-6);
            assertArrayEquals(new float[] {2, 16}, net.blob("x").readGradient());
        }
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void whateverALayerThrowsArrivesIntactAndTheNetGoesOn(Place place) {
        AtomicReference<String> failing = new AtomicReference<>("factory");
        Error thrown = new AssertionError("the layer's own", new IOException("its cause"));
        Consumer<String> step = name -> {
            if (name.equals(failing.get())) {
                throw thrown;
            }
        };
        Layer.register("Failing", setup -> {
            step.accept("factory");
            return new Layer() {
                @Override
                public void reshape(LayerBlobs blobs) {
                    step.accept("reshape");
                    Layer.super.reshape(blobs);
                }

                @Override
                public void forward(LayerBlobs blobs) {
                    step.accept("forward");
                    blobs.top(0).write(blobs.bottom(0).read());
                }

                @Override
                public void backward(LayerBlobs blobs) {
                    step.accept("backward");
                    blobs.bottom(0).writeGradient(blobs.top(0).readGradient());
                }
            };
        });
        String layers = layer("Failing", "x", "y", "") + layer("Energy", "y", "loss", "");
        Options options = place.options();
        assertSame(thrown, assertThrows(Error.class, () -> Net.parse(INPUT + layers, Phase.TRAIN, options)));
        failing.set("");
        try (Net net = net(place, layers)) {
            for (String name : new String[] {"reshape", "forward", "backward"}) {
                failing.set(name);
                assertSame(thrown, assertThrows(Error.class, net::forwardBackward));
                failing.set("");
                assertEquals(2.5, net.forwardBackward(), 1e-6);
            }
        }
    }

    @Test
    void theFactoryLearnsItsPlaceAndClosingFreesTheLayer() throws InterruptedException {
        List<LayerSetup> setups = new ArrayList<>();
        List<LayerBlobs> seen = new ArrayList<>();
        List<WeakReference<Layer>> layers = new ArrayList<>();
        Layer.register("Probe", setup -> {
            setups.add(setup);
            Layer layer = seen::add;
            layers.add(new WeakReference<>(layer));
            return layer;
        });
        try (Net net = net(Place.CPU, layer("Probe", "x", "y", "python_param { module: 'm' param_str: 'é' }"))) {
            net.forward();
            assertFails(UnsupportedOperationException.class, net::backward, "no backward pass");
        }
        LayerSetup setup = setups.get(0);
        assertEquals(Arrays.asList("y", "é", Phase.TRAIN, 1, 1),
            Arrays.asList(setup.name(), setup.argument(), setup.phase(), setup.bottomCount(), setup.topCount()));
        assertArrayEquals(new int[] {1, 2}, setup.bottomShape(0));
        assertTrue(setup.definition().contains("module: \"m\""), setup.definition());
        assertThrows(IllegalStateException.class, () -> setup.addParameter("", 1));
        assertThrows(IllegalStateException.class, () -> seen.get(0).top(0).read());
        Checks.collectGarbage();
        assertNull(layers.get(0).get());
    }

    @Test
    void mistakesAreNamed() {
        assertFails(IllegalArgumentException.class, () -> Layer.register("ReLU", Gain::new), "'ReLU'");
        String layers = layer("Odd", "x", "y", "");
        Layer.register("Odd", setup -> null);
        assertFails(NullPointerException.class, () -> net(Place.CPU, layers), "'Odd'");
        Layer.register("Odd", setup -> {
            setup.addParameter("typo: 1", 1);
            return blobs -> {};
        });
        assertFails(DefinitionException.class, () -> net(Place.CPU, layers), "'y'", "typo");
        Layer.register("Odd", setup -> {
            setup.addParameter("", -1);
            return blobs -> {};
        });
        assertFails(ShapeException.class, () -> net(Place.CPU, layers), "'y'", "-1");

        AtomicReference<Net> own = new AtomicReference<>();
        Layer.register("Odd", setup -> blobs -> own.get().forward());
        try (Net net = net(Place.CPU, layers)) {
            own.set(net);
            assertFails(IllegalStateException.class, net::forward, "within its own pass");
        }
    }
}
