package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTimeoutPreemptively;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.FloatBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicReferenceArray;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.caffe.FloatAdamSolver;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatBlobVector;
import org.bytedeco.javacpp.caffe.FloatMemoryDataLayer;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.FloatSolver;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.FerrocaffeException;
import org.ferrocaffe.InternalException;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Solver;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.internal.NativeBlob;
import org.junit.jupiter.api.Test;

/** Eight threads make 100,000 seeded calls on objects that they share, close, reshape and drop. */
class RandomCallsTest {
    private static final int THREADS = 8;
    private static final int CALLS = 100_000;
    private static final int SLOTS = 4;
    private static final String DOUBLER = "input: 'x' input_shape { dim: 1 dim: 1 } layer { name: 'y' bottom: 'x' "
        + "top: 'y' type: 'InnerProduct' inner_product_param { num_output: 1 weight_filler { value: 2 } } }";

    @Test
    void onlyExceptionsCome() throws Exception {
        Child.succeed(Child.jvm("-Xmx96m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1",
            "-Dferrocaffe.precision=fp32", Calls.class.getName()));
    }

    /** Making one can need a lock that the closing thread holds. */
    @Test
    void closingDoesNotWaitForAnAttachmentThatIsBeingMade() {
        NativeBlob blob = NativeBlob.create(new int[] {1});
        String made = blob.attach(String.class, () -> {
            assertTimeoutPreemptively(Duration.ofMinutes(1), blob::close);
            return "made";
        });
        assertEquals("made", made);
    }

    /** A few objects that any thread may use or replace. */
    private static final class Pool<T> {
        private final AtomicReferenceArray<T> slots = new AtomicReferenceArray<>(SLOTS);
        private final Function<Random, T> maker;

        Pool(Function<Random, T> maker) {
            this.maker = maker;
            for (int i = 0; i < SLOTS; i++) {
                slots.set(i, maker.apply(new Random(i)));
            }
        }

        T any(Random random) {
            return slots.get(random.nextInt(SLOTS));
        }

        T put(Random random, T object) {
            return slots.getAndSet(random.nextInt(SLOTS), object);
        }

        /** Returns the one that was replaced. */
        T renew(Random random) {
            return put(random, maker.apply(random));
        }
    }

    static final class Calls {
        private final Options options = Options.defaults().withDevice(OnBestDevice.choose());
        private final NetParameter line = Line.parse(Line.NET, new NetParameter());
        private final NetParameter memory = Line.parse(LentMemoryTest.MEMORY, new NetParameter());
        private final SolverParameter training = Line.parse(Line.SOLVER, new SolverParameter());
        private final Pool<FloatNet> nets = new Pool<>(r -> new FloatNet(r.nextInt(3) == 0 ? memory : line));
        private final Pool<FloatSolver> solvers = new Pool<>(r -> new FloatAdamSolver(training));
        private final Pool<FloatBlob> blobs = new Pool<>(r -> new FloatBlob(new int[] {1, 2}));
        private final Pool<FloatPointer> pointers = new Pool<>(r -> new FloatBlob(new int[] {8}).cpu_data());
        private final Pool<FloatBuffer> buffers = new Pool<>(r -> FloatBuffer.allocate(8));
        private final Pool<Net> ourNets = new Pool<>(r -> Line.net(options));
        private final Pool<Solver> ourSolvers = new Pool<>(r -> Solver.parse(Line.SOLVER, options));
        private final byte[] weights = doublerWeights();
        private final Pool<Model> models =
            new Pool<>(r -> Model.load(DOUBLER.getBytes(StandardCharsets.UTF_8), weights, options));
        private final Pool<Predictor> predictors = new Pool<>(r -> models.any(r).newPredictor());

        private final List<Consumer<Random>> often = Arrays.asList(
            r -> nets.any(r).Forward(),
            r -> nets.any(r).Backward(),
            r -> nets.any(r).ForwardBackward(new FloatBlobVector(blobs.any(r))),
            r -> nets.any(r).ForwardFromTo(small(r), small(r)),
            r -> nets.any(r).BackwardFromTo(small(r), small(r)),
            r -> nets.any(r).Reshape(),
            r -> nets.any(r).Update(),
            r -> nets.any(r).ToProto(new NetParameter(), true),
            r -> nets.any(r).ShareTrainedLayersWith(nets.any(r)),
            r -> nets.any(r).layers().get(small(r))
                .Forward(new FloatBlobVector(blobs.any(r)), new FloatBlobVector(blobs.any(r))),
            r -> new FloatMemoryDataLayer(nets.any(r).layers().get(0)).Reset(pointers.any(r), pointers.any(r), 2),
            r -> solvers.any(r).Step(small(r)),
            r -> blobs.put(r, nets.any(r).blobs().get(small(r))),
            r -> blobs.renew(r),
            r -> blobs.any(r).CopyFrom(blobs.any(r), r.nextBoolean(), false),
            r -> blobs.any(r).Update(),
            r -> blobs.any(r).sumsq_diff(),
            r -> blobs.any(r).data_at(small(r), small(r), 0, 0),
            r -> pointers.put(r, r.nextBoolean() ? blobs.any(r).cpu_data() : blobs.any(r).mutable_cpu_diff()),
            r -> pointers.any(r).put(small(r), small(r)),
            r -> pointers.any(r).get(new float[4], small(r), small(r)),
            r -> pointers.any(r).zero(),
            r -> buffers.put(r, pointers.any(r).asBuffer()),
            r -> buffers.any(r).put(small(r), 1),
            r -> ourNets.any(r).forwardBackward(),
            r -> ourNets.any(r).blob("scores").readGradient(),
            r -> ourNets.any(r).blob("x").write(new float[2]),
            r -> ourSolvers.any(r).step(1),
            this::predict);

        private final List<Consumer<Random>> seldom = Arrays.asList(
            r -> nets.renew(r),
            r -> nets.renew(r).close(),
            r -> nets.put(r, solvers.any(r).net()),
            r -> solvers.renew(r).close(),
            r -> blobs.put(r, solvers.any(r).net().params().get(0)),
            r -> blobs.any(r).close(),
            r -> blobs.any(r).Reshape(new int[] {small(r), small(r)}),
            r -> blobs.any(r).ShareData(blobs.any(r)),
            r -> blobs.any(r).set_cpu_data(pointers.any(r)),
            r -> pointers.any(r).close(),
            r -> ourNets.renew(r).close(),
            r -> ourNets.any(r).blob("x").reshape(small(r), 2),
            r -> ourSolvers.any(r).cancel(),
            r -> ourSolvers.renew(r).close(),
            r -> models.renew(r).close(),
            r -> predictors.renew(r).close());

        private static byte[] doublerWeights() {
            NetParameter message = new NetParameter();
            OnBestDevice.netOf(DOUBLER).ToProto(message);
            return message.SerializeAsString().getStringBytes();
        }

        /** Whatever other threads do, a prediction that returns is right. */
        private void predict(Random random) {
            float[] batch = new float[1 + random.nextInt(3)];
            Arrays.fill(batch, random.nextInt(1000));
            float[] result = predictors.any(random).predict(Tensor.of(batch, batch.length, 1)).toArray();
            assertEquals(batch.length, result.length);
            assertEquals(2 * batch[0], result[batch.length - 1]);
        }

        /** Mostly a valid index or length. */
        private static int small(Random random) {
            return random.nextInt(10) == 0 ? random.nextInt(9) - 2 : random.nextInt(3);
        }

        /** Returns the number of calls that succeeded. */
        private int run(long seed) {
            Random random = new Random(seed);
            int succeeded = 0;
            for (int call = 1; call <= CALLS / THREADS; call++) {
                List<Consumer<Random>> kind = random.nextInt(25) == 0 ? seldom : often;
                try {
                    kind.get(random.nextInt(kind.size())).accept(random);
                    succeeded++;
                } catch (InternalException e) {
                    throw e;
                } catch (FerrocaffeException | IllegalArgumentException | IllegalStateException
                        | IndexOutOfBoundsException | ClassCastException e) {
                    assertFalse(e instanceof DeviceException, e.toString());
                }
                if (call % 2500 == 0) {
                    System.gc();
                }
            }
            return succeeded;
        }

        public static void main(String[] args) throws Exception {
            Calls calls = new Calls();
            ExecutorService threads = Executors.newFixedThreadPool(THREADS);
            List<Callable<Integer>> work = new ArrayList<>();
            IntStream.range(0, THREADS).forEach(seed -> work.add(() -> calls.run(seed)));
            List<Future<Integer>> results = threads.invokeAll(work);
            threads.shutdown();
            int succeeded = 0;
            for (Future<Integer> result : results) {
                succeeded += result.get();
            }
            System.out.println(succeeded + " calls succeeded");
            assertTrue(succeeded > CALLS / 4 && succeeded < CALLS);
            assertEquals(Line.LOSS, Line.floatNet().ForwardBackward(), 1e-6);
        }
    }
}
