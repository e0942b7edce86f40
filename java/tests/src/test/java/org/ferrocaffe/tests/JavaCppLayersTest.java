package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.read;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import org.bytedeco.javacpp.caffe.BlobProto;
import org.bytedeco.javacpp.caffe.BoolVector;
import org.bytedeco.javacpp.caffe.BoolVectorVector;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatBlobVector;
import org.bytedeco.javacpp.caffe.FloatBlobVectorVector;
import org.bytedeco.javacpp.caffe.FloatLayer;
import org.bytedeco.javacpp.caffe.FloatLayerSharedVector;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.Timer;
import org.ferrocaffe.ShapeException;
import org.junit.jupiter.api.Test;

class JavaCppLayersTest extends OnBestDevice {
    private static float[] gradient(FloatNet net) {
        return read(net.learnable_params().get(0).cpu_diff());
    }

    @Test
    void layersRunAndAreTimedOneByOne() {
        FloatNet net = Line.floatNet();
        FloatLayerSharedVector layers = net.layers();
        FloatBlobVectorVector bottoms = net.bottom_vecs();
        FloatBlobVectorVector tops = net.top_vecs();
        BoolVectorVector needed = net.bottom_need_backward();
        Timer total = new Timer();
        Timer timer = new Timer();
        total.Start();
        float loss = 0;
        float micros = 0;
        for (int i = 0; i < layers.size(); i++) {
            timer.Start();
            layers.get(i).Reshape(bottoms.get(i), tops.get(i));
            loss += layers.get(i).Forward(bottoms.get(i), tops.get(i));
            micros += timer.MicroSeconds();
        }
        for (long i = layers.size() - 1; i >= 0; i--) {
            layers.get(i).Backward(tops.get(i), needed.get(i), bottoms.get(i));
        }
        assertEquals(Line.LOSS, loss, 1e-6);
        assertArrayEquals(Line.GRADIENT, gradient(net), 1e-6f);
        assertTrue(micros > 0 && micros < total.MicroSeconds());
        assertEquals(total.MicroSeconds() / 1e3, total.MilliSeconds(), total.Seconds());
        assertArrayEquals(new boolean[] {true, false}, needed.get(2).get());
    }

    @Test
    void aLayerRunsOnOtherBlobsAndLeavesTheNetsOwn() {
        FloatNet net = Line.feed(netOf("force_backward: true " + Line.NET));
        FloatLayer layer = net.layer_by_name("scores");
        layer.blobs().get(0).set_cpu_data(new float[] {1, 2, 3, 4});
        FloatBlob in = new FloatBlob(new int[] {2, 2});
        FloatBlob out = new FloatBlob();
        in.set_cpu_data(new float[] {1, 0, 1, 1});
        layer.Forward(new FloatBlobVector(in), new FloatBlobVector(out));
        assertArrayEquals(new float[] {1, 3, 3, 7}, read(out.cpu_data()));

        out.mutable_cpu_diff().put(new float[] {1, 0, 0, 1});
        layer.Backward(new FloatBlobVector(out), new BoolVector(false), new FloatBlobVector(in));
        assertEquals(0, in.asum_diff());
        assertArrayEquals(new float[] {1, 0, 1, 1}, gradient(net));
        layer.Backward(new FloatBlobVector(out), new BoolVector(true), new FloatBlobVector(in));
        assertArrayEquals(new float[] {1, 2, 3, 4}, read(in.cpu_diff()));

        net.Forward();
        assertArrayEquals(new float[] {5, 11}, read(net.blob_by_name("scores").cpu_data()));
        assertFails(IllegalArgumentException.class,
            () -> layer.Forward(new FloatBlobVector(in, in), new FloatBlobVector(out)), "scores", "2");
        assertFails(IllegalArgumentException.class, () -> Line.floatNet().layer_by_name("scores")
            .Backward(new FloatBlobVector(out), new BoolVector(true), new FloatBlobVector(in)), "force_backward");
    }

    @Test
    void topsThatShareMemoryOutlastOtherBottomsAndGrowth() {
        FloatNet net = netOf("force_backward: true input: 'x' input_shape { dim: [1, 2, 1] }"
            + "layer { name: 'flat' type: 'Flatten' bottom: 'x' top: 'flat' }");
        FloatBlob x = net.blob_by_name("x");
        FloatBlob flat = net.blob_by_name("flat");
        FloatBlob other = new FloatBlob(new int[] {1, 2, 1});
        x.mutable_cpu_data().put(new float[] {1, 2});
        assertArrayEquals(new float[] {1, 2}, read(flat.cpu_data()));

        other.mutable_cpu_data().put(new float[] {3, 4});
        net.layer_by_name("flat").Forward(new FloatBlobVector(other), new FloatBlobVector(flat));
        assertArrayEquals(new float[] {3, 4}, read(flat.cpu_data()));
        assertArrayEquals(new float[] {1, 2}, read(x.cpu_data()));

        net.Forward();
        assertArrayEquals(new float[] {1, 2}, read(flat.cpu_data()));
        x.Reshape(new int[] {2, 2, 1});
        assertArrayEquals(new float[] {1, 2}, read(flat.cpu_data()));
    }

    @Test
    void aParameterCanBeFrozenAndThawed() {
        FloatNet net = Line.floatNet();
        net.ForwardBackward();
        net.layer_by_name("scores").set_param_propagate_down(0, false);
        assertFalse(net.layer_by_name("scores").param_propagate_down(0));
        net.ForwardBackward();
        assertArrayEquals(Line.GRADIENT, gradient(net), 1e-6f);
        net.layer_by_name("scores").set_param_propagate_down(0, true);
        net.ForwardBackward();
        assertEquals(2 * Line.GRADIENT[0], gradient(net)[0], 1e-6f);
    }

    @Test
    void rangesAddUpToWholePasses() {
        FloatNet net = Line.floatNet();
        assertEquals(0, net.ForwardTo(1));
        assertEquals(Line.LOSS, net.ForwardFrom(2), 1e-6);
        net.BackwardTo(2);
        net.BackwardFrom(1);
        assertArrayEquals(Line.GRADIENT, gradient(net), 1e-6f);
    }

    @Test
    void theStructureIsCaffes() {
        String product = "type: 'InnerProduct' bottom: 'x' inner_product_param { num_output: 1 } "
            + "param { name: 'shared' lr_mult: 2 decay_mult: 3 } ";
        FloatNet net = netOf("input: 'x' input_shape { dim: 1 dim: 1 } layer { name: 'a' top: 'a' " + product + "}"
            + "layer { name: 'b' top: 'b' loss_weight: 0.5 " + product + "param { lr_mult: 4 } }");
        assertEquals("Split", net.layers().get(1).type().getString());
        assertEquals(4, net.params().size());
        assertEquals(net.params().get(3), net.learnable_params().get(2));
        assertArrayEquals(new float[] {2, 1, 4}, read(net.params_lr()));
        assertArrayEquals(new float[] {3, 1, 1}, read(net.params_weight_decay()));
        assertArrayEquals(new float[] {0, 0, 0, 0, 0.5f}, read(net.blob_loss_weights()));
        assertEquals(0.5, net.layer_by_name("b").loss(0));
        assertEquals("b", net.blob_names().get(net.top_ids(3).get(0)).getString());
        assertEquals(net.top_ids(1).get(1), net.bottom_ids(3).get(0));
    }

    @Test
    void aNetWithNoLayersHandsBackItsInput() {
        FloatNet net = netOf("input: 'x' input_shape { dim: 2 }");
        FloatBlob input = new FloatBlob(new int[] {2});
        input.set_cpu_data(Line.X);
        assertArrayEquals(Line.X, read(net.Forward(new FloatBlobVector(input)).get(0).cpu_data()));
        assertEquals(0, net.ForwardBackward(new FloatBlobVector(input)));
    }

    @Test
    void blobsComputeShareAndBecomeMessages() {
        FloatBlob blob = new FloatBlob(new int[] {2, 2});
        blob.set_cpu_data(new float[] {1, -2, 3, -4});
        blob.mutable_cpu_diff().put(new float[] {1, 1, -1, -1});
        blob.scale_diff(2);
        blob.Update();
        blob.scale_data(-1);
        assertArrayEquals(new float[] {12, 46, 8, 16},
            new float[] {blob.asum_data(), blob.sumsq_data(), blob.asum_diff(), blob.sumsq_diff()});
        BlobProto message = new BlobProto();
        blob.ToProto(message, true);
        FloatBlob copy = new FloatBlob();
        copy.FromProto(message);
        assertEquals(-5, copy.data_at(new int[] {1}));
        assertEquals(-2, copy.diff_at(new int[] {1, 1}));
        assertFails(ShapeException.class, () -> new FloatBlob(new int[] {4}).FromProto(message, false));
        copy.ShareData(blob);
        blob.mutable_cpu_data().put(0, 9);
        assertEquals(9, copy.cpu_data().get(0));

        FloatBlob array = new FloatBlob(2L);
        array.position(1).Reshape(1, 1, 1, 5);
        assertArrayEquals(new int[] {0, 5}, new int[] {array.position(0).count(), array.position(1).count()});
    }
}
