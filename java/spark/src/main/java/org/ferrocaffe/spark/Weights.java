package org.ferrocaffe.spark;

import java.io.Serializable;
import java.util.UUID;
import org.apache.spark.SparkContext;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.broadcast.Broadcast;
import org.ferrocaffe.internal.NativeModel;
import org.ferrocaffe.internal.NativeOptions;
import org.ferrocaffe.internal.NativePredictor;

/** A caffemodel, which is broadcast once however often its model is copied and used. */
final class Weights implements Serializable {
    private static final long serialVersionUID = 1;

    final byte[] caffemodel;

    /** Whether some layer is known to get none. */
    private final boolean isPartial;
    private transient SparkContext context;
    private transient Shared shared;

    /** What tasks get. */
    static final class Shared implements Serializable {
        private static final long serialVersionUID = 1;

        final String id = UUID.randomUUID().toString();

        private final Broadcast<byte[]> broadcast;

        private Shared(Broadcast<byte[]> broadcast) {
            this.broadcast = broadcast;
        }

        byte[] caffemodel() {
            return broadcast.value();
        }
    }

    Weights(byte[] caffemodel) {
        this(caffemodel, false);
    }

    Weights(byte[] caffemodel, boolean isPartial) {
        this.caffemodel = caffemodel;
        this.isPartial = isPartial;
    }

    /** Fails on the driver, as every task would, if one of the blobs depends on a layer that gets no weights. */
    void require(byte[] definition, String[] blobs) {
        if (isPartial) {
            try (NativeModel model = NativeModel.load(definition, caffemodel, "the weights", NativeOptions.CPU);
                NativePredictor predictor = model.newPredictor(NativeOptions.CPU)) {
                for (String blob : blobs) {
                    predictor.output(blob);
                }
            }
        }
    }

    synchronized Shared in(SparkContext current) {
        if (context != current) {
            shared = new Shared(JavaSparkContext.fromSparkContext(current).broadcast(caffemodel));
            context = current;
        }
        return shared;
    }
}
