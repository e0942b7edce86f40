package org.bytedeco.caffe;

import java.lang.reflect.InvocationTargetException;
import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.function.IntFunction;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerPointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.LayerHook;
import org.ferrocaffe.internal.LayerOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.NetOps;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Elements;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.FloatView;
import org.ferrocaffe.javacpp.internal.IntView;
import org.ferrocaffe.javacpp.internal.LayerRef;
import org.ferrocaffe.javacpp.internal.Loans;
import org.ferrocaffe.javacpp.internal.NetCallbacks;
import org.ferrocaffe.javacpp.internal.Outputs;
import org.ferrocaffe.javacpp.internal.Pointers;
import org.ferrocaffe.javacpp.internal.Proxy;

/** A net. Each pass runs where the calling thread's mode says, even if that was set after the net was built. */
public class FloatNet extends Proxy {
    public FloatNet(Pointer p) {
        super(p, NativeNet.class);
    }

    /** Builds a net in the phase of the message's state, and leaves the message as it is. */
    public FloatNet(NetParameter param) {
        super(create(Fields.of(param).toBytes()));
    }

    public FloatNet(String paramFile, int phase) {
        this(paramFile, phase, 0, null);
    }

    /** The root net must be null: nets share no data layers, but divide the samples by {@code set_solver_rank}. */
    public FloatNet(NetParameter param, FloatNet rootNet) {
        this(withoutRoot(param, rootNet));
    }

    public FloatNet(String paramFile, int phase, FloatNet rootNet) {
        this(withoutRoot(paramFile, rootNet), phase);
    }

    public FloatNet(String paramFile, int phase, int level, StringVector stages) {
        super(create(readDefinition(paramFile, phase, level, stages)));
    }

    /** Builds another net in this one's place. The callbacks stay. */
    public void Init(NetParameter param) {
        NetCallbacks old = NetCallbacks.of(net());
        replace(() -> create(Fields.of(param).toBytes()));
        NetCallbacks.of(net()).inherit(old);
    }

    /** Copies a definition with only the layers that its state admits. */
    public static void FilterNet(NetParameter param, NetParameter filtered) {
        NetParameter source = new NetParameter(param);
        filtered.CopyFrom(source);
        filtered.clear_layer();
        for (int i = 0; i < source.layer_size(); i++) {
            if (LayerOps.get().isInState(Fields.of(source.layer(i)).toBytes(), Fields.of(source.state()).toBytes())) {
                filtered.add_layer().Swap(source.mutable_layer(i));
            }
        }
    }

    public static boolean StateMeetsRule(NetState state, NetStateRule rule, String layerName) {
        LayerParameter layer = new LayerParameter();
        layer.add_include().CopyFrom(rule);
        return LayerOps.get().isInState(Fields.of(layer).toBytes(), Fields.of(state).toBytes());
    }

    private static <T> T withoutRoot(T definition, FloatNet rootNet) {
        if (rootNet != null) {
            throw new IllegalArgumentException("a net cannot share a root net's layers; use Caffe.set_solver_rank");
        }
        return definition;
    }

    private static NativeNet create(byte[] definition) {
        return NativeNet.create(definition, NativeOptions.FOLLOW_THREAD, Caffe.solver_rank(), Caffe.solver_count());
    }

    private static byte[] readDefinition(String file, int phase, int level, StringVector stages) {
        String[] names = stages == null ? new String[0] : Elements.of(stages).toArray(new String[0]);
        return Engine.get().withState(Engine.get().readText(Engine.NET, Pointers.text(file)), phase, level, names);
    }

    private NativeNet net() {
        return targetOf(this, NativeNet.class);
    }

    /** The net, in agreement with the memory that it has borrowed, and with the samples for so many passes. */
    private NativeNet settled(int passes) {
        return Loans.settle(net(), passes);
    }

    // Passes.

    /** Copies the blobs into the inputs, runs both passes and returns the loss. Gradients of weights add up. */
    public float ForwardBackward(FloatBlobVector bottom) {
        return pass(bottom, true);
    }

    public float ForwardBackward() {
        return pass(null, true);
    }

    /** Copies the blobs into the inputs, runs the forward pass and returns the net's own output blobs. */
    public FloatBlobVector Forward(FloatBlobVector bottom) {
        return Forward(bottom, (float[]) null);
    }

    public FloatBlobVector Forward(FloatBlobVector bottom, float[] loss) {
        return Forward(bottom, loss == null ? null : FloatBuffer.wrap(loss));
    }

    public FloatBlobVector Forward(FloatBlobVector bottom, FloatBuffer loss) {
        float value = pass(bottom, false);
        if (loss != null) {
            loss.put(loss.position(), value);
        }
        return output_blobs();
    }

    public FloatBlobVector Forward(FloatBlobVector bottom, FloatPointer loss) {
        float value = pass(bottom, false);
        if (loss != null && !loss.isNull()) {
            loss.put(0, value);
        }
        return output_blobs();
    }

    public FloatBlobVector Forward() {
        return Forward((float[]) null);
    }

    public FloatBlobVector Forward(float[] loss) {
        return Forward((FloatBlobVector) null, loss);
    }

    public FloatBlobVector Forward(FloatBuffer loss) {
        return Forward((FloatBlobVector) null, loss);
    }

    public FloatBlobVector Forward(FloatPointer loss) {
        return Forward((FloatBlobVector) null, loss);
    }

    public FloatBlobVector ForwardPrefilled() {
        return Forward();
    }

    public FloatBlobVector ForwardPrefilled(float[] loss) {
        return Forward(loss);
    }

    public FloatBlobVector ForwardPrefilled(FloatBuffer loss) {
        return Forward(loss);
    }

    public FloatBlobVector ForwardPrefilled(FloatPointer loss) {
        return Forward(loss);
    }

    /** Takes and returns a serialised {@code BlobProtoVector}. An empty input leaves the net's as they are. */
    public BytePointer Forward(BytePointer inputs) {
        return serialise(withInputs(inputs).Forward());
    }

    public BytePointer Forward(BytePointer inputs, float[] loss) {
        return serialise(withInputs(inputs).Forward(loss));
    }

    public BytePointer Forward(BytePointer inputs, FloatBuffer loss) {
        return serialise(withInputs(inputs).Forward(loss));
    }

    public BytePointer Forward(BytePointer inputs, FloatPointer loss) {
        return serialise(withInputs(inputs).Forward(loss));
    }

    public String Forward(String inputs) {
        return Forward(ByteView.of(inputs)).getString();
    }

    public String Forward(String inputs, float[] loss) {
        return Forward(ByteView.of(inputs), loss).getString();
    }

    public String Forward(String inputs, FloatBuffer loss) {
        return Forward(ByteView.of(inputs), loss).getString();
    }

    public String Forward(String inputs, FloatPointer loss) {
        return Forward(ByteView.of(inputs), loss).getString();
    }

    private FloatNet withInputs(BytePointer inputs) {
        BlobProtoVector given = new BlobProtoVector(Fields.parse("BlobProtoVector", Pointers.bytes(inputs)).proxy());
        if (given.blobs_size() != 0 && given.blobs_size() != num_inputs()) {
            throw new IllegalArgumentException(given.blobs_size() + " blobs do not fit " + num_inputs() + " inputs");
        }
        IntStream.range(0, given.blobs_size()).forEach(i -> input_blobs().get(i).FromProto(given.blobs(i)));
        return this;
    }

    private static BytePointer serialise(FloatBlobVector blobs) {
        BlobProtoVector message = new BlobProtoVector();
        Arrays.stream(blobs.get()).forEach(blob -> blob.ToProto(message.add_blobs()));
        return message.SerializeAsString();
    }

    private float pass(FloatBlobVector bottom, boolean backward) {
        NativeNet net = settled(1);
        float loss;
        if (bottom == null || bottom.empty()) {
            loss = backward ? net.forwardBackward() : net.forward();
        } else {
            loss = net.feedAndRun(Loans.settle(Elements.of(bottom)), backward);
        }
        Loans.settle(net, 0);
        return loss;
    }

    public float ForwardFromTo(int start, int end) {
        float loss = settled(1).forwardRange(start, end);
        settled(0);
        return loss;
    }

    public float ForwardFrom(int start) {
        return ForwardFromTo(start, layerCount() - 1);
    }

    public float ForwardTo(int end) {
        return ForwardFromTo(0, end);
    }

    public void Backward() {
        settled(0).backward();
    }

    public void BackwardFromTo(int start, int end) {
        settled(0).backwardRange(start, end);
    }

    public void BackwardFrom(int start) {
        BackwardFromTo(start, 0);
    }

    public void BackwardTo(int end) {
        BackwardFromTo(layerCount() - 1, end);
    }

    public void set_debug_info(boolean value) {
        NetOps.get().setDebugInfo(net(), value);
    }

    public void Reshape() {
        net().reshape();
    }

    // Callbacks.

    /** Called around each layer, also in a solver's passes. With any, layers are not fused. */
    public static class Callback extends Proxy {
        public Callback(Pointer p) {
            super(checkKind(p, Callback.class), Object.class);
        }

        public Callback() {
            super(proxyTo(new Object()), Object.class);
        }

        /** It may use the net. What it throws ends the pass and reaches its caller. */
        protected void run(int layer) {}
    }

    public void add_before_forward(Callback callback) {
        NetCallbacks.of(net()).add(LayerHook.BEFORE_FORWARD, callback, callback::run);
    }

    public PointerPointer<Pointer> before_forward() {
        return NetCallbacks.of(net()).at(LayerHook.BEFORE_FORWARD);
    }

    public void add_after_forward(Callback callback) {
        NetCallbacks.of(net()).add(LayerHook.AFTER_FORWARD, callback, callback::run);
    }

    public PointerPointer<Pointer> after_forward() {
        return NetCallbacks.of(net()).at(LayerHook.AFTER_FORWARD);
    }

    public void add_before_backward(Callback callback) {
        NetCallbacks.of(net()).add(LayerHook.BEFORE_BACKWARD, callback, callback::run);
    }

    public PointerPointer<Pointer> before_backward() {
        return NetCallbacks.of(net()).at(LayerHook.BEFORE_BACKWARD);
    }

    public void add_after_backward(Callback callback) {
        NetCallbacks.of(net()).add(LayerHook.AFTER_BACKWARD, callback, callback::run);
    }

    public PointerPointer<Pointer> after_backward() {
        return NetCallbacks.of(net()).at(LayerHook.AFTER_BACKWARD);
    }

    // Weights.

    public void ClearParamDiffs() {
        net().clearParamDiffs();
    }

    /** Subtracts each weight's diff from it. */
    public void Update() {
        settled(0).update();
        settled(0);
    }

    public void CopyTrainedLayersFrom(String trainedFilename) {
        settled(0).loadWeights(Pointers.text(trainedFilename));
        settled(0);
    }

    /** The file's contents decide its format, here and below. */
    public void CopyTrainedLayersFromBinaryProto(String trainedFilename) {
        CopyTrainedLayersFrom(trainedFilename);
    }

    public void CopyTrainedLayersFromHDF5(String trainedFilename) {
        CopyTrainedLayersFrom(trainedFilename);
    }

    public void CopyTrainedLayersFrom(NetParameter param) {
        settled(0).loadWeightsFrom(Fields.of(param).toBytes());
        settled(0);
    }

    public void ShareTrainedLayersWith(FloatNet other) {
        net().shareWeightsWith(targetOf(other, NativeNet.class));
    }

    public void ToProto(NetParameter param) {
        ToProto(param, false);
    }

    public void ToProto(NetParameter param, boolean writeDiff) {
        Fields.of(param).replace(settled(0).toProto(writeDiff));
    }

    public void ToHDF5(String filename) {
        ToHDF5(filename, false);
    }

    public void ToHDF5(String filename, boolean writeDiff) {
        NetOps.get().saveHdf5(settled(0), Pointers.text(filename), writeDiff);
    }

    public FloatBlobSharedVector params() {
        return new FloatBlobSharedVector(Elements.vector("FloatBlobSharedVector", net().params()));
    }

    /** A parameter that several layers share appears once. */
    public FloatBlobVector learnable_params() {
        return vectorOf(Outputs.select(net().params(), NetOps.get().learnableIndices(net())));
    }

    public FloatPointer params_lr() {
        return multipliers(false);
    }

    public FloatPointer params_weight_decay() {
        return multipliers(true);
    }

    public BoolVector has_params_lr() {
        return new NetParamTable(net()).anyStates(ParamSpec::has_lr_mult);
    }

    public BoolVector has_params_decay() {
        return new NetParamTable(net()).anyStates(ParamSpec::has_decay_mult);
    }

    /** For each of {@code params()}, the index of the one whose memory it shares, or -1. */
    public IntPointer param_owners() {
        return IntView.of(new NetParamTable(net()).owners());
    }

    public StringIntMap param_names_index() {
        return new NetParamTable(net()).rowsByName();
    }

    public StringVector param_display_names() {
        return new NetParamTable(net()).displayNames();
    }

    /** Makes parameters of one name share their owner's memory again, as they do from the start. */
    public void ShareWeights() {
        FloatBlob[] params = params().get();
        int[] owners = new NetParamTable(net()).owners();
        IntStream.range(0, owners.length).filter(i -> owners[i] >= 0).forEach(i -> {
            params[i].ShareData(params[owners[i]]);
            params[i].ShareDiff(params[owners[i]]);
        });
    }

    private FloatPointer multipliers(boolean decay) {
        return floats(NetOps.get().learnableIndices(net()).length, i -> NetOps.get().multiplier(net(), i, decay));
    }

    private static FloatPointer floats(int count, IntFunction<Float> element) {
        float[] values = new float[count];
        for (int i = 0; i < count; i++) {
            values[i] = element.apply(i);
        }
        return FloatView.of(values);
    }

    // Structure.

    public BytePointer name() {
        return ByteView.of(net().name());
    }

    public int phase() {
        return net().phase();
    }

    public StringVector blob_names() {
        return new StringVector(Elements.vector("StringVector", net().blobNames()));
    }

    public FloatBlobSharedVector blobs() {
        return new FloatBlobSharedVector(Elements.vector("FloatBlobSharedVector", net().blobs()));
    }

    public boolean has_blob(String name) {
        return net().blobNames().contains(Pointers.text(name));
    }

    /** Returns null for an unknown name. */
    public FloatBlob blob_by_name(String name) {
        int index = net().blobNames().indexOf(Pointers.text(name));
        return index < 0 ? null : new FloatBlob(proxyTo(net().blobs().get(index)));
    }

    public int num_inputs() {
        return net().inputIndices().length;
    }

    public int num_outputs() {
        return net().outputIndices().length;
    }

    public IntPointer input_blob_indices() {
        return IntView.of(net().inputIndices());
    }

    public IntPointer output_blob_indices() {
        return IntView.of(net().outputIndices());
    }

    public FloatBlobVector input_blobs() {
        return blobsAt(net().inputIndices());
    }

    public FloatBlobVector output_blobs() {
        return vectorOf(Outputs.of(net()));
    }

    private FloatBlobVector blobsAt(int[] indices) {
        return vectorOf(Outputs.select(net().blobs(), indices));
    }

    private static FloatBlobVector vectorOf(List<NativeBlob> blobs) {
        return new FloatBlobVector(Elements.vector("FloatBlobVector", blobs));
    }

    public StringVector layer_names() {
        return new StringVector(net().layerNames());
    }

    /** Includes the inserted Split layers. */
    public FloatLayerSharedVector layers() {
        NativeNet net = net();
        List<LayerRef> layers = IntStream.range(0, layerCount())
            .mapToObj(index -> new LayerRef(net, index))
            .collect(Collectors.toList());
        return new FloatLayerSharedVector(Elements.vector("FloatLayerSharedVector", layers));
    }

    public boolean has_layer(String name) {
        return layer_by_name(name) != null;
    }

    /** Returns null for an unknown name. */
    public FloatLayer layer_by_name(String name) {
        int index = Arrays.asList(net().layerNames()).lastIndexOf(Pointers.text(name));
        return index < 0 ? null : new FloatLayer(proxyTo(new LayerRef(net(), index)));
    }

    /** Downcasts the layer. */
    public <L extends FloatLayer> L layer_by_name(Class<L> type, String name) {
        FloatLayer layer = layer_by_name(name);
        try {
            return layer == null ? null : type.getConstructor(Pointer.class).newInstance(layer);
        } catch (InvocationTargetException e) {
            throw e.getCause() instanceof RuntimeException
                ? (RuntimeException) e.getCause() : new IllegalStateException(e.getCause());
        } catch (ReflectiveOperationException e) {
            throw new IllegalArgumentException(type.getName() + " has no public cast constructor", e);
        }
    }

    public FloatPointer blob_loss_weights() {
        return floats(net().blobNames().size(), blob -> NetOps.get().lossWeight(net(), blob));
    }

    public IntPointer bottom_ids(int layer) {
        return IntView.of(LayerOps.get().bottomIndices(net(), layer));
    }

    public FloatBlobVectorVector bottom_vecs() {
        return blobsOfLayers(layer -> LayerOps.get().bottomIndices(net(), layer));
    }

    public IntPointer top_ids(int layer) {
        return IntView.of(LayerOps.get().topIndices(net(), layer));
    }

    public FloatBlobVectorVector top_vecs() {
        return blobsOfLayers(layer -> LayerOps.get().topIndices(net(), layer));
    }

    private FloatBlobVectorVector blobsOfLayers(IntFunction<int[]> indices) {
        return new FloatBlobVectorVector(
            IntStream.range(0, layerCount()).mapToObj(indices).map(this::blobsAt).toArray(FloatBlobVector[]::new));
    }

    public BoolVectorVector bottom_need_backward() {
        BoolVectorVector layers = new BoolVectorVector(layerCount());
        for (int layer = 0; layer < layers.size(); layer++) {
            int bottoms = LayerOps.get().bottomIndices(net(), layer).length;
            for (int bottom = 0; bottom < bottoms; bottom++) {
                layers.get(layer).push_back(LayerOps.get().bottomNeedsDiff(net(), layer, bottom));
            }
        }
        return layers;
    }

    public BoolVector layer_need_backward() {
        BoolVector needed = new BoolVector();
        IntStream.range(0, layerCount()).forEach(layer -> needed.push_back(LayerOps.get().needsBackward(net(), layer)));
        return needed;
    }

    private int layerCount() {
        return net().layerCount();
    }
}
