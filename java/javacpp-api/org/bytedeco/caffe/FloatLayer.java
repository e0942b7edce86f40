package org.bytedeco.caffe;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.LayerOps;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.javacpp.internal.BlobCounts;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Elements;
import org.ferrocaffe.javacpp.internal.Fields;
import org.ferrocaffe.javacpp.internal.LayerRef;
import org.ferrocaffe.javacpp.internal.Loans;
import org.ferrocaffe.javacpp.internal.Proxy;

/** A layer of a net, which it keeps alive, or one that stands alone. */
public class FloatLayer extends Proxy {
    private final boolean isOwner;

    public FloatLayer(Pointer p) {
        super(p, LayerRef.class);
        isOwner = false;
    }

    /** Makes a layer of the message's type that belongs to no net. It runs once it is set up. */
    public FloatLayer(LayerParameter param) {
        super(proxyTo(new LayerRef(Fields.of(param).toBytes())), LayerRef.class);
        isOwner = true;
    }

    /** Spaces separate the types, here and below. */
    static Pointer checkCast(Pointer p, String types) {
        FloatLayer layer = new FloatLayer(p);
        if (p != null && !layer.isAmong(types)) {
            throw new ClassCastException("layer '" + layer.layerName() + "' is of type " + layer.typeName() + ", not "
                + types.replace(" ", " or "));
        }
        return p;
    }

    /** The class of one type decides it, whatever the message says. */
    static LayerParameter withType(LayerParameter param, String types) {
        LayerParameter copy = new LayerParameter(param);
        if (!types.contains(" ")) {
            copy.set_type(types);
        } else if (!Arrays.asList(types.split(" ")).contains(param.type().getString())) {
            throw new IllegalArgumentException(
                "the type is '" + param.type().getString() + "', but must be " + types.replace(" ", " or "));
        }
        return copy;
    }

    LayerRef layer() {
        return targetOf(this, LayerRef.class);
    }

    private String layerName() {
        return layer_param().name().getString();
    }

    private String typeName() {
        return layer().isSetUp() ? layer().net().layerType(layer().index()) : layer_param().type().getString();
    }

    private boolean isAmong(String types) {
        return Arrays.asList(types.split(" ")).contains(typeName());
    }

    @Override
    public void deallocate(boolean deallocate) {
        if (deallocate && isOwner && !isNull()) {
            layer().close();
        }
        super.deallocate(deallocate);
    }

    /** Checks the blobs, makes the weights and shapes the tops. A net's layer has its weights already. */
    public void SetUp(FloatBlobVector bottom, FloatBlobVector top) {
        if (layer().isAlone()) {
            layer().setUp(settled(bottom), settled(top), Caffe.solver_rank(), Caffe.solver_count());
        } else {
            Reshape(bottom, top);
        }
    }

    public void LayerSetUp(FloatBlobVector bottom, FloatBlobVector top) {
        SetUp(bottom, top);
    }

    /** Returns a copy of the layer's definition. */
    public LayerParameter layer_param() {
        return new LayerParameter(Fields.parse("LayerParameter", layer().definition()).proxy());
    }

    /** Writes the definition with the weights. */
    public void ToProto(LayerParameter param, boolean writeDiff) {
        param.CopyFrom(layer_param());
        if (layer().isSetUp()) {
            param.clear_blobs();
            for (FloatBlob blob : blobs().get()) {
                blob.ToProto(param.add_blobs(), writeDiff);
            }
        }
    }

    public BytePointer type() {
        return ByteView.of(typeName());
    }

    /** Returns the layer's weights. There are none before it is set up. */
    public FloatBlobSharedVector blobs() {
        return !layer().isSetUp() ? new FloatBlobSharedVector() : new FloatBlobSharedVector(
            Elements.vector("FloatBlobSharedVector", layer().net().layerParams(layer().index())));
    }

    /** Returns a top's loss weight. */
    public float loss(int topIndex) {
        return layer().isSetUp() ? LayerOps.get().lossWeight(layer().net(), layer().index(), topIndex) : 0;
    }

    private BlobCounts counts() {
        BlobCounts counts = BlobCounts.of(typeName());
        if (isAmong("LSTM RNN") && layer_param().recurrent_param().expose_hidden()) {
            return counts.withStates(isAmong("LSTM") ? 2 : 1);
        }
        return isAmong("Pooling") && layer_param().pooling_param().pool() != PoolingParameter.MAX
            ? counts.withOneTop() : counts;
    }

    public int ExactNumBottomBlobs() {
        return counts().bottoms.exact;
    }

    public int MinBottomBlobs() {
        return counts().bottoms.min;
    }

    public int MaxBottomBlobs() {
        return counts().bottoms.max;
    }

    public int ExactNumTopBlobs() {
        return counts().tops.exact;
    }

    public int MinTopBlobs() {
        return counts().tops.min;
    }

    public int MaxTopBlobs() {
        return counts().tops.max;
    }

    public boolean EqualNumBottomTopBlobs() {
        return isAmong("Convolution Deconvolution");
    }

    /** Whether a net gives it a top if its definition names none. */
    public boolean AutoTopBlobs() {
        return typeName().endsWith("Loss");
    }

    /** False for labels and for the marks of sequences. */
    public boolean AllowForceBackward(int bottomIndex) {
        if (isAmong("ContrastiveLoss LSTMUnit")) {
            return bottomIndex != 2;
        }
        return bottomIndex != 1 || isAmong("EuclideanLoss") || !AutoTopBlobs() && !isAmong("LSTM RNN");
    }

    /** No layer serves several nets: each net's data layers read their own part, by {@code set_solver_rank}. */
    public boolean ShareInParallel() {
        return false;
    }

    public boolean IsShared() {
        return false;
    }

    public void SetShared(boolean isShared) {
        if (isShared) {
            throw new IllegalArgumentException("layer '" + layerName() + "' cannot be shared between nets");
        }
    }

    public boolean param_propagate_down(int paramId) {
        return LayerOps.get().paramNeedsDiff(layer().net(), layer().index(), paramId);
    }

    public void set_param_propagate_down(int paramId, boolean value) {
        LayerOps.get().setParamNeedsDiff(layer().net(), layer().index(), paramId, value);
    }

    public void Reshape(FloatBlobVector bottom, FloatBlobVector top) {
        LayerOps.get().reshape(layer().net(), layer().index(), settled(bottom), settled(top));
    }

    /** Runs this layer alone, on the net's own blobs or on others, and returns its weighted loss. */
    public float Forward(FloatBlobVector bottom, FloatBlobVector top) {
        NativeNet net = Loans.settle(layer().net(), 1);
        float loss = LayerOps.get().forward(net, layer().index(), settled(bottom), settled(top));
        settled(top);
        return loss;
    }

    /** It can propagate only to bottoms that the net's {@code bottom_need_backward()} marks. */
    public void Backward(FloatBlobVector top, BoolVector propagateDown, FloatBlobVector bottom) {
        NativeNet net = Loans.settle(layer().net(), 0);
        NativeBlob[] bottoms = settled(bottom);
        List<Runnable> restorers = new ArrayList<>();
        for (int i = 0; i < bottoms.length; i++) {
            boolean computed = LayerOps.get().bottomNeedsDiff(net, layer().index(), i);
            if (propagateDown.get(i) && !computed) {
                throw new IllegalArgumentException("the net computes no gradient for bottom " + i + " of layer '"
                    + layerName() + (layer().isAlone() ? "'" : "'; build it with force_backward: true"));
            }
            if (computed && !propagateDown.get(i)) {
                restorers.add(saveDiff(bottoms[i]));
            }
        }
        LayerOps.get().backward(net, layer().index(), bottoms, settled(top));
        restorers.forEach(Runnable::run);
    }

    /** Returns what puts the diff back. */
    private static Runnable saveDiff(NativeBlob blob) {
        NativeBlob saved = NativeBlob.createEmpty();
        saved.copyFrom(blob, true, true);
        return () -> {
            blob.copyFrom(saved, true, false);
            saved.close();
        };
    }

    private static NativeBlob[] settled(FloatBlobVector blobs) {
        return Loans.settle(Elements.of(blobs));
    }
}
