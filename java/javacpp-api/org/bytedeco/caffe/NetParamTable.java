package org.bytedeco.caffe;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Predicate;
import org.ferrocaffe.internal.LayerOps;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.NetOps;
import org.ferrocaffe.javacpp.internal.Fields;

/** The parameters of a net in the order of {@code params()}, each with its {@code param} entry and its owner. */
final class NetParamTable {
    private static final class Row {
        /** Its position in its layer. */
        private int position;
        private int learnable;
        private ParamSpec spec;
    }

    private final List<Row> rows = new ArrayList<>();
    /** The row of each learnable parameter. */
    private final int[] owners;

    NetParamTable(NativeNet net) {
        owners = NetOps.get().learnableIndices(net);
        for (int index = 0; index < net.layerCount(); index++) {
            int[] learnable = LayerOps.get().learnableIndices(net, index);
            Fields definition = Fields.parse("LayerParameter", net.layerDefinition(index));
            LayerParameter layer = new LayerParameter(definition.proxy());
            for (int position = 0; position < learnable.length; position++) {
                Row row = new Row();
                row.position = position;
                row.learnable = learnable[position];
                row.spec = position < layer.param_size() ? layer.param(position) : new ParamSpec();
                if ("BatchNorm".equals(net.layerType(index))) {
                    // Caffe states this for the statistics.
                    row.spec.set_lr_mult(0);
                }
                rows.add(row);
            }
        }
    }

    /** For each, the row of the parameter whose memory it shares, or -1. */
    int[] owners() {
        int[] result = new int[rows.size()];
        for (int i = 0; i < result.length; i++) {
            int owner = owners[rows.get(i).learnable];
            result[i] = owner == i ? -1 : owner;
        }
        return result;
    }

    /** For each learnable parameter, whether any layer that shares it has such an entry. */
    BoolVector anyStates(Predicate<ParamSpec> states) {
        BoolVector result = new BoolVector(owners.length);
        rows.stream().filter(row -> states.test(row.spec)).forEach(row -> result.put(row.learnable, true));
        return result;
    }

    StringIntMap rowsByName() {
        StringIntMap result = new StringIntMap();
        rows.forEach(row -> result.entries().put(row.spec.name().getString(), owners[row.learnable]));
        result.entries().remove("");
        return result;
    }

    /** One without a name goes by its position. */
    StringVector displayNames() {
        StringVector result = new StringVector();
        for (Row row : rows) {
            String name = row.spec.name().getString();
            result.push_back(name.isEmpty() ? Integer.toString(row.position) : name);
        }
        return result;
    }
}
