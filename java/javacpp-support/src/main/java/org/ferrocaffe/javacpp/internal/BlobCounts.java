package org.ferrocaffe.javacpp.internal;

import java.util.HashMap;
import java.util.Map;

/** How many bottoms and tops Caffe's layers say that they take. The engine makes its own checks. */
public final class BlobCounts {
    /** Caffe's word for no limit. */
    private static final int ANY = -1;

    private static final Map<String, BlobCounts> BY_TYPE = new HashMap<>();
    private static final Limit UNSTATED = between(ANY, ANY);

    static {
        put(exactly(0), exactly(1), "Parameter");
        put(exactly(0), exactly(2), "ImageData MemoryData WindowData");
        put(exactly(0), atLeast(1), "DummyData HDF5Data Input");
        put(exactly(0), between(1, 2), "Data");
        put(exactly(1), exactly(1), "AbsVal ArgMax BNLL BatchNorm Clip Dropout ELU Embed Exp Flatten Im2col "
            + "InnerProduct LRN Log MVN PReLU Power ReLU Reduction Reshape SPP Sigmoid Softmax Swish TanH "
            + "Threshold Tile");
        put(exactly(1), atLeast(1), "Slice Split");
        put(exactly(1), between(1, 2), "Pooling");
        put(exactly(2), exactly(0), "HDF5Output");
        put(exactly(2), exactly(1),
            "BatchReindex Crop EuclideanLoss HingeLoss MultinomialLogisticLoss SigmoidCrossEntropyLoss");
        put(exactly(2), between(1, 2), "Accuracy SoftmaxWithLoss");
        put(exactly(3), exactly(1), "Axpy ContrastiveLoss");
        put(exactly(3), exactly(2), "LSTMUnit");
        put(atLeast(1), exactly(0), "Silence");
        put(atLeast(1), exactly(1), "Concat");
        put(atLeast(1), atLeast(1), "Convolution Deconvolution");
        put(atLeast(2), exactly(1), "Eltwise");
        put(atLeast(2), atLeast(1), "Filter");
        put(between(1, 2), exactly(1), "Bias Scale");
        put(between(2, 3), exactly(1), "LSTM RNN");
        put(between(2, 3), between(1, 2), "InfogainLoss");
    }

    /** Either an exact number or a range is stated. */
    public static final class Limit {
        public final int exact;
        public final int min;
        public final int max;

        private Limit(int exact, int min, int max) {
            this.exact = exact;
            this.min = min;
            this.max = max;
        }
    }

    public final Limit bottoms;
    public final Limit tops;

    private BlobCounts(Limit bottoms, Limit tops) {
        this.bottoms = bottoms;
        this.tops = tops;
    }

    /** A type that Caffe lacks states nothing. */
    public static BlobCounts of(String type) {
        return BY_TYPE.getOrDefault(type, new BlobCounts(UNSTATED, UNSTATED));
    }

    /** For a recurrent layer that takes and gives so many hidden states. */
    public BlobCounts withStates(int states) {
        return new BlobCounts(between(bottoms.min + states, bottoms.max + states), exactly(tops.exact + states));
    }

    /** For Pooling without a mask to give. */
    public BlobCounts withOneTop() {
        return new BlobCounts(bottoms, between(1, 1));
    }

    private static void put(Limit bottoms, Limit tops, String types) {
        for (String type : types.split(" ")) {
            BY_TYPE.put(type, new BlobCounts(bottoms, tops));
        }
    }

    private static Limit exactly(int count) {
        return new Limit(count, ANY, ANY);
    }

    private static Limit atLeast(int min) {
        return between(min, ANY);
    }

    private static Limit between(int min, int max) {
        return new Limit(ANY, min, max);
    }
}
