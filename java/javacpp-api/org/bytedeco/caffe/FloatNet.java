package org.bytedeco.caffe;

import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Elements;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.IntView;
import org.ferrocaffe.javacpp.internal.LayerRef;
import org.ferrocaffe.javacpp.internal.Proxy;

/** A net. Each pass runs where the calling thread's mode says, even if that was set after the net was built. */
public class FloatNet extends Proxy {
    public FloatNet(Pointer p) {
        super(p, NativeNet.class);
    }

    /** Builds a net in the phase of the message's state, and leaves the message as it is. */
    public FloatNet(NetParameter param) {
        super(NativeNet.create(Fields.of(param).toBytes(), Engine.FOLLOW_THREAD, null));
    }

    public FloatNet(String paramFile, int phase) {
        this(paramFile, phase, 0, null);
    }

    public FloatNet(String paramFile, int phase, int level, StringVector stages) {
        super(NativeNet.create(readDefinition(paramFile, phase, level, stages), Engine.FOLLOW_THREAD, null));
    }

    private static byte[] readDefinition(String file, int phase, int level, StringVector stages) {
        String[] names = stages == null ? new String[0] : Elements.of(stages).toArray(new String[0]);
        return Engine.get().withState(Engine.get().readText(Engine.NET, file), phase, level, names);
    }

    private NativeNet net() {
        return targetOf(this, NativeNet.class);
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
        if (!isNull(loss)) {
            loss.put(0, value);
        }
        return output_blobs();
    }

    public FloatBlobVector Forward() {
        return Forward((float[]) null);
    }

    public FloatBlobVector Forward(float[] loss) {
        return Forward(null, loss);
    }

    public FloatBlobVector Forward(FloatBuffer loss) {
        return Forward(null, loss);
    }

    public FloatBlobVector Forward(FloatPointer loss) {
        return Forward(null, loss);
    }

    public FloatBlobVector ForwardPrefilled() {
        return Forward();
    }

    private float pass(FloatBlobVector bottom, boolean backward) {
        NativeBlob[] none = {};
        return net().feedAndRun(bottom == null ? none : Elements.of(bottom).toArray(none), backward);
    }

    public float ForwardFromTo(int start, int end) {
        return net().forwardRange(start, end);
    }

    public void Backward() {
        net().backward();
    }

    public void BackwardFromTo(int start, int end) {
        net().backwardRange(start, end);
    }

    public void Reshape() {
        net().reshape();
    }

    // Weights.

    public void ClearParamDiffs() {
        net().clearParamDiffs();
    }

    /** Subtracts each weight's diff from it. */
    public void Update() {
        net().update();
    }

    public void CopyTrainedLayersFrom(String trainedFilename) {
        net().loadWeights(trainedFilename);
    }

    public void CopyTrainedLayersFrom(NetParameter param) {
        net().loadWeightsFrom(Fields.of(param).toBytes());
    }

    public void ShareTrainedLayersWith(FloatNet other) {
        net().shareWeightsWith(targetOf(other, NativeNet.class));
    }

    public void ToProto(NetParameter param) {
        ToProto(param, false);
    }

    public void ToProto(NetParameter param, boolean writeDiff) {
        Fields.of(param).replace(net().toProto(writeDiff));
    }

    public FloatBlobSharedVector params() {
        return new FloatBlobSharedVector(Elements.vector("FloatBlobSharedVector", net().params()));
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
        return net().blobNames().contains(name);
    }

    /** Returns null for an unknown name. */
    public FloatBlob blob_by_name(String name) {
        int index = net().blobNames().indexOf(name);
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
        return blobsAt(net().outputIndices());
    }

    private FloatBlobVector blobsAt(int[] indices) {
        List<NativeBlob> blobs = IntStream.of(indices).mapToObj(net().blobs()::get).collect(Collectors.toList());
        return new FloatBlobVector(Elements.vector("FloatBlobVector", blobs));
    }

    public StringVector layer_names() {
        return new StringVector(net().layerNames());
    }

    /** Includes the inserted Split layers. */
    public FloatLayerSharedVector layers() {
        NativeNet net = net();
        List<LayerRef> layers = IntStream.range(0, net.layerNames().length)
            .mapToObj(index -> new LayerRef(net, index))
            .collect(Collectors.toList());
        return new FloatLayerSharedVector(Elements.vector("FloatLayerSharedVector", layers));
    }

    public boolean has_layer(String name) {
        return layer_by_name(name) != null;
    }

    /** Returns null for an unknown name. */
    public FloatLayer layer_by_name(String name) {
        int index = Arrays.asList(net().layerNames()).lastIndexOf(name);
        return index < 0 ? null : new FloatLayer(proxyTo(new LayerRef(net(), index)));
    }
}
