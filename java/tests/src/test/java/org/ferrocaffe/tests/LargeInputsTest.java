package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Server;
import org.ferrocaffe.ServerOptions;
import org.ferrocaffe.Tensor;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Inputs that are large enough to go to a GPU in pieces arrive whole, from every kind of buffer. */
class LargeInputsTest {
    private static final String NET = "input: 'x' input_shape { dim: 1 dim: 8 } "
        + "layer { name: 'y' type: 'Scale' bottom: 'x' top: 'y' scale_param { num_axes: 0 filler { value: 2 } } }";
    private static final int COUNT = 1_500_003;

    /** Each has room for the values from its position on. */
    private static List<FloatBuffer> buffers() {
        ByteBuffer unaligned = ByteBuffer.allocateDirect(4 * COUNT + 21);
        unaligned.position(1);
        List<FloatBuffer> buffers = Arrays.asList(FloatBuffer.allocate(COUNT + 5),
            ByteBuffer.allocateDirect(4 * COUNT + 20).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer(),
            ByteBuffer.allocateDirect(4 * COUNT + 20).order(ByteOrder.BIG_ENDIAN).asFloatBuffer(),
            unaligned.slice().order(ByteOrder.nativeOrder()).asFloatBuffer(),
            ByteBuffer.allocate(4 * COUNT + 20).asFloatBuffer());
        buffers.forEach(buffer -> buffer.position(5));
        return buffers;
    }

    @ParameterizedTest
    @EnumSource(Place.class)
    void everyValueArrives(Place place) {
        Random random = new Random(1);
        try (Net net = Net.parse(NET, Phase.TEST, place.options());
                Model model = Model.load(NET.getBytes(StandardCharsets.UTF_8), net.weightsAsBytes(), place.options());
                Predictor predictor = model.newPredictor();
                Server server = model.newServer(ServerOptions.defaults())) {
            List<CompletableFuture<Void>> checks = new ArrayList<>();
            for (FloatBuffer buffer : buffers()) {
                float[] doubled = new float[COUNT];
                for (int index = 0; index < COUNT; index++) {
                    doubled[index] = 2 * random.nextFloat();
                    buffer.put(buffer.position() + index, doubled[index] / 2);
                }
                for (FloatBuffer view : Arrays.asList(buffer, buffer.asReadOnlyBuffer())) {
                    Tensor input = Tensor.of(view, 1, COUNT);
                    assertArrayEquals(doubled, predictor.predict(input).toArray());
                    checks.add(server.predictAsync(input).thenAccept(y -> assertArrayEquals(doubled, y.toArray())));
                }
                // The server has its own copy by now.
                buffer.put(buffer.position(), -1);
            }
            checks.forEach(CompletableFuture::join);
        }
    }
}
