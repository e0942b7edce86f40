package org.ferrocaffe;

import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Function;
import org.ferrocaffe.internal.JavaLayer;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.Services;

/** Presents a user's {@link Layer} to the library. */
final class LayerAdapter extends JavaLayer {
    /** The engine takes a name only once, so it is given a look-up in this map. */
    private static final Map<String, Function<LayerSetup, ? extends Layer>> FACTORIES = new ConcurrentHashMap<>();

    private final LayerSetup setup;
    private final Layer layer;
    private LayerBlobs blobs;

    private LayerAdapter(String type, LayerSetup setup) {
        this.setup = setup;
        layer = Objects.requireNonNull(FACTORIES.get(type).apply(setup), "the factory of '" + type + "' returned null");
        setup.finished = true;
    }

    static synchronized void register(String type, Function<LayerSetup, ? extends Layer> factory) {
        if (Objects.requireNonNull(type, "type").isEmpty()) {
            throw new IllegalArgumentException("a layer type needs a name");
        }
        if (FACTORIES.put(type, Objects.requireNonNull(factory, "factory")) != null) {
            return;
        }
        try {
            Services.get().registerLayer(type,
                (texts, phase, shapes, tops) -> new LayerAdapter(type, new LayerSetup(texts, phase, shapes, tops)));
        } catch (RuntimeException e) {
            FACTORIES.remove(type);
            throw e;
        }
    }

    @Override
    protected boolean isLoss() {
        return setup.loss;
    }

    @Override
    protected int parameterCount() {
        return setup.parameterShapes.size();
    }

    @Override
    protected int[] parameterShape(int index) {
        return setup.parameterShapes.get(index);
    }

    @Override
    protected String parameterFiller(int index) {
        return setup.fillers.get(index);
    }

    @Override
    protected void useBlobs(List<NativeBlob> bottoms, List<NativeBlob> tops, List<NativeBlob> parameters) {
        blobs = new LayerBlobs(bottoms, tops, parameters);
    }

    @Override
    protected void run(Pass pass, int[] needsGradient) {
        blobs.needsGradient = needsGradient;
        if (pass == Pass.RESHAPE) {
            layer.reshape(blobs);
        } else if (pass == Pass.FORWARD) {
            layer.forward(blobs);
        } else {
            layer.backward(blobs);
        }
    }
}
