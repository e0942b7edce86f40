package org.ferrocaffe.peer;

import java.io.IOException;
import java.util.Arrays;
import org.bytedeco.caffe.FloatBlob;
import org.bytedeco.caffe.FloatInnerProductLayer;
import org.bytedeco.caffe.FloatNet;
import org.bytedeco.caffe.FloatSGDSolver;
import org.bytedeco.caffe.FloatSolver;
import org.bytedeco.caffe.FloatSolverRegistry;
import org.bytedeco.caffe.NetParameter;
import org.bytedeco.caffe.SolverParameter;
import org.bytedeco.caffe.StringIntMap;
import org.bytedeco.caffe.global.caffe;
import org.bytedeco.caffe.presets.caffe.ActionCallback;

/** Random nets, and solvers around them. */
final class NetCalls {
    private static final int CHANNELS = 2;
    private static final String[] SOLVERS = {"SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"};
    private static final String STATISTIC = " param { lr_mult: 0 decay_mult: 0 }";
    /** Each keeps the shape. */
    private static final String[] LAYERS = {
        "type: 'Convolution' convolution_param { num_output: 2 kernel_size: 3 pad: 1 } param { lr_mult: 0.5 }",
        "type: 'Convolution' convolution_param { num_output: 2 kernel_size: 1 } param { name: 'shared' decay_mult: 2 }",
        "type: 'Convolution' convolution_param { num_output: 2 kernel_size: 1 } param { name: 'shared' }",
        "type: 'Pooling' pooling_param { pool: AVE kernel_size: 3 pad: 1 }",
        "type: 'Scale' scale_param { bias_term: true } param { lr_mult: 0 }",
        // Without these entries Caffe would mark it as needing a backward pass, though it learns nothing.
        "type: 'BatchNorm'" + STATISTIC + STATISTIC + STATISTIC,
        "type: 'TanH'",
        "type: 'ReLU' relu_param { negative_slope: 0.1 }",
        "type: 'Eltwise' bottom: 'x'",
    };

    private NetCalls() {}

    private static String definition() {
        StringBuilder text = new StringBuilder("name: 'random' state { stage: 'on' } layer { name: 'input' "
            + "type: 'Input' top: 'x' top: 'label' input_param { shape { dim: [2, 2, 3, 3] } shape { dim: 2 } } }");
        String last = "x";
        for (int left = Calls.between(2, 5); left > 0; left--) {
            String name = "layer" + left;
            String head = "layer { name: '" + name + "' bottom: '" + last + "' top: '" + name + "' ";
            text.append(head + LAYERS[Calls.RANDOM.nextInt(LAYERS.length)] + " include { stage: 'on' } }");
            text.append(head + "type: 'Sigmoid' exclude { stage: 'on' } }");
            last = name;
        }
        return text + "layer { name: 'scores' type: 'InnerProduct' bottom: '" + last + "' top: 'scores' "
            + "inner_product_param { num_output: " + CHANNELS + " } }"
            + "layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: 'scores' bottom: 'label' top: 'loss' }";
    }

    private static void feed(FloatNet net) {
        Calls.fill(net.blob_by_name("x\0"));
        Calls.fillLabels(net.input_blobs().get(1), CHANNELS);
    }

    private static void printWeights(String what, FloatNet net) {
        for (FloatBlob weights : net.learnable_params().get()) {
            Calls.printData(what, weights);
            Calls.printDiff(what, weights);
        }
    }

    static void runNet() throws IOException {
        String text = definition();
        NetParameter definition = Calls.parse(text, new NetParameter());
        NetParameter filtered = new NetParameter();
        FloatNet.FilterNet(definition, filtered);
        Calls.print("FilterNet", Calls.text(filtered.ShortDebugString()),
            FloatNet.StateMeetsRule(filtered.state(), filtered.layer(1).include(0), "layer"));
        FloatNet net = new FloatNet(new NetParameter());
        if (Calls.RANDOM.nextBoolean()) {
            net.Init(definition);
        } else {
            net = new FloatNet(Calls.file(text), caffe.TRAIN);
        }
        describe(net);
        for (FloatBlob weights : net.params().get()) {
            caffe.caffe_abs_float(weights.count(), Calls.fill(weights).cpu_data(), weights.mutable_cpu_data());
        }
        feed(net);
        net.Forward();
        for (int call = 0; call < 10; call++) {
            int kind = Calls.RANDOM.nextInt(7);
            call(kind, net);
            String blob = Calls.text(net.blob_names().get(Calls.RANDOM.nextInt((int) net.blobs().size())));
            Calls.printData("net call " + kind + " " + blob, net.blob_by_name(blob));
            printWeights("net call " + kind, net);
        }
    }

    private static void describe(FloatNet net) {
        Calls.print("names", Calls.text(net.name()), net.phase(), Calls.texts(net.layer_names()),
            Calls.texts(net.blob_names()), net.has_blob("scores\0"), net.has_layer("loss\0"), net.has_blob("\0x"));
        Calls.print("backward", net.layer_need_backward(), net.bottom_need_backward());
        Calls.print("params", Calls.ints(net.param_owners()), Calls.texts(net.param_display_names()),
            net.has_params_lr(), net.has_params_decay());
        Calls.printFloats("lr", net.params_lr(), net.learnable_params().size());
        Calls.printFloats("decay", net.params_weight_decay(), net.learnable_params().size());
        StringIntMap named = net.param_names_index();
        for (StringIntMap.Iterator at = named.begin(); !at.equals(named.end()); at.increment()) {
            Calls.print("named", Calls.text(at.first()), at.second(), named.get(at.first()));
        }
    }

    private static void call(int kind, FloatNet net) {
        int cut = Calls.between(1, (int) net.layers().size() - 1);
        switch (kind) {
            case 0:
                int batch = Calls.between(2, 4);
                net.blob_by_name("x").Reshape(batch, CHANNELS, 3, 3);
                net.blob_by_name("label").Reshape(new int[] {batch});
                net.Reshape();
                feed(net);
                Calls.printData("output", net.Forward().get(0));
                break;
            case 1:
                feed(net);
                Calls.printFloats("ForwardBackward", net.ForwardBackward());
                break;
            case 2:
                feed(net);
                Calls.printFloats("forward in two", net.ForwardTo(cut - 1), net.ForwardFrom(cut));
                break;
            case 3:
                net.Forward();
                net.BackwardTo(cut);
                net.BackwardFrom(cut - 1);
                break;
            case 4:
                net.ClearParamDiffs();
                net.ShareWeights();
                break;
            case 5:
                Arrays.stream(net.learnable_params().get()).forEach(weights -> weights.scale_diff(0.01f));
                net.Update();
                break;
            default:
                NetParameter stored = new NetParameter();
                net.ToProto(stored);
                Calls.fill(new FloatInnerProductLayer(net.layer_by_name("scores")).blobs().get(0));
                net.CopyTrainedLayersFrom(stored);
        }
    }

    static void runSolver(int round) throws IOException {
        String type = SOLVERS[round % SOLVERS.length];
        String momentum = "AdaGrad RMSProp".contains(type) ? "" : "momentum: 0.9 ";
        // Nothing upgrades the old field here, so it has no effect.
        String choice = "SGD".equals(type) ? "solver_type: RMSPROP " : "type: '" + type + "' ";
        FloatSolver solver = FloatSolverRegistry.CreateSolver(Calls.parse(choice + momentum
            + "base_lr: 0.01 lr_policy: 'step' gamma: 0.5 stepsize: 2 weight_decay: 0.01 delta: 0.001 iter_size: "
            + Calls.between(1, 2) + " net_param {" + definition() + "}", new SolverParameter()));
        FloatNet net = solver.net();
        Arrays.stream(net.params().get()).forEach(Calls::fill);
        if (Calls.RANDOM.nextBoolean()) {
            solver.add_callback(new SolverCallback(() -> feed(net),
                () -> Calls.printDiff("gradient", net.layer_by_name("scores").blobs().get(0))));
        }
        int stop = Calls.between(1, 6);
        int[] asked = {0};
        solver.SetActionFunction(new ActionCallback() {
            @Override
            public int call() {
                return ++asked[0] == stop ? caffe.STOP : caffe.NONE;
            }
        });
        for (int call = 0; call < 3; call++) {
            feed(net);
            solver.Step(Calls.between(1, 3));
            Calls.print(Calls.text(solver.type()), solver.iter(), asked, solver.callbacks().size());
            printWeights(type, net);
            Calls.printData("history", new FloatSGDSolver(solver).history().get(0));
        }
        Calls.print("action", solver.GetRequestedAction());
    }
}
