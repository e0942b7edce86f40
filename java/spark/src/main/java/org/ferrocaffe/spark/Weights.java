package org.ferrocaffe.spark;

import java.io.Serializable;
import java.util.UUID;
import org.apache.spark.SparkContext;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.broadcast.Broadcast;

/** A caffemodel, which is broadcast once however often its model is copied and used. */
final class Weights implements Serializable {
    private static final long serialVersionUID = 1;

    final String id = UUID.randomUUID().toString();
    final byte[] caffemodel;

    private transient SparkContext context;
    private transient Broadcast<byte[]> broadcast;

    Weights(byte[] caffemodel) {
        this.caffemodel = caffemodel;
    }

    synchronized Broadcast<byte[]> in(SparkContext current) {
        if (context != current) {
            broadcast = JavaSparkContext.fromSparkContext(current).broadcast(caffemodel);
            context = current;
        }
        return broadcast;
    }
}
