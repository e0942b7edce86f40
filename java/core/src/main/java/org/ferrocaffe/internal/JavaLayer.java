package org.ferrocaffe.internal;

import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** A layer as the library calls it. Whatever a method throws reaches the caller of the net unchanged. */
public abstract class JavaLayer {
    /** Makes the layers of one type. */
    public interface Factory {
        /**
         * The texts are the layer's name, its {@code param_str} and its whole definition. The shapes hold, for each
         * bottom, the number of axes and then their lengths.
         */
        JavaLayer create(String[] texts, int phase, int[] bottomShapes, int topCount);
    }

    /** What the net asks of a layer. */
    protected enum Pass {
        RESHAPE, FORWARD, BACKWARD
    }

    /** The library refers to them weakly. */
    private static final Set<JavaLayer> IN_USE = ConcurrentHashMap.newKeySet();

    private final List<NativeBlob> blobs = new ArrayList<>();

    protected abstract boolean isLoss();

    protected abstract int parameterCount();

    protected abstract int[] parameterShape(int index);

    /** The text of a FillerParameter. */
    protected abstract String parameterFiller(int index);

    /** Called once, before any pass. */
    protected abstract void useBlobs(List<NativeBlob> bottoms, List<NativeBlob> tops, List<NativeBlob> parameters);

    /** There is a flag, 0 or 1, for each bottom and then for each parameter. */
    protected abstract void run(Pass pass, int[] needsGradient);

    // Called by the library, one call at a time.

    private void keep() {
        IN_USE.add(this);
    }

    private void bind(long[] ids, int bottoms, int tops) {
        for (long id : ids) {
            blobs.add(new NativeBlob(id, null));
        }
        useBlobs(blobs.subList(0, bottoms), blobs.subList(bottoms, bottoms + tops),
            blobs.subList(bottoms + tops, ids.length));
    }

    private void dispatch(int pass, int[] needsGradient) {
        run(Pass.values()[pass], needsGradient);
    }

    private void unbind() {
        IN_USE.remove(this);
        blobs.forEach(NativeBlob::close);
    }
}
