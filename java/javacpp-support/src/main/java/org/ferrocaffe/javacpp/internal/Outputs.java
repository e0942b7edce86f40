package org.ferrocaffe.javacpp.internal;

import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;

/** A net's output blobs, looked up once: every {@code Forward} returns them. */
public final class Outputs {
    private final List<NativeBlob> blobs;

    private Outputs(NativeNet net) {
        blobs = select(net.blobs(), net.outputIndices());
    }

    public static List<NativeBlob> of(NativeNet net) {
        return net.attach(Outputs.class, () -> new Outputs(net)).blobs;
    }

    public static List<NativeBlob> select(List<NativeBlob> blobs, int[] indices) {
        return IntStream.of(indices).mapToObj(blobs::get).collect(Collectors.toList());
    }
}
