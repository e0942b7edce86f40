package org.ferrocaffe.spark;

import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.Map;
import org.apache.spark.ml.param.DoubleParam;
import org.apache.spark.ml.param.IntParam;
import org.apache.spark.ml.param.Param;
import org.apache.spark.ml.param.ParamValidators;
import org.apache.spark.ml.param.Params;

/** Makes and reads parameters. Spark knows a parameter by its owner and name, so each call may make a new object. */
final class Settings {
    private Settings() {}

    static Param<String> choice(Params owner, String name, String doc, String... choices) {
        return new Param<>(owner.uid(), name, doc + ": " + String.join(", ", choices),
            ParamValidators.inArray(Arrays.asList(choices)));
    }

    static IntParam positive(Params owner, String name, String doc) {
        return new IntParam(owner.uid(), name, doc + " (at least 1)", ParamValidators.gtEq(1));
    }

    static DoubleParam notNegative(Params owner, String name, String doc) {
        return new DoubleParam(owner.uid(), name, doc + " (at least 0)", ParamValidators.inRange(0, Float.MAX_VALUE));
    }

    @SuppressWarnings("unchecked")
    static <T extends CaffeParams<T>, V> T with(CaffeParams<T> owner, Param<V> param, V value) {
        if (value == null) {
            throw new IllegalArgumentException(param.name() + " cannot be null");
        }
        owner.set(param, value);
        return (T) owner;
    }

    static void setSharedDefaults(CaffeParams<?> owner) {
        owner.setDefault(owner.inputCols(), new String[0]);
        owner.setDefault(owner.outputCols(), new String[0]);
        owner.setDefault(owner.outputType(), "vector");
        owner.setDefault(owner.predictionCol(), "");
        owner.setDefault(owner.batchSize(), 32);
        owner.setDefault(owner.handleInvalid(), "error");
        owner.setDefault(owner.device(), "auto");
        owner.setDefault(owner.precision(), "auto");
        owner.setDefault(owner.resize(), new int[0]);
        owner.setDefault(owner.mean(), new double[] {0});
        owner.setDefault(owner.scale(), new double[] {1});
        owner.setDefault(owner.rgb(), false);
        owner.setDefault(owner.inputSize(), new int[0]);
        owner.setDefault(owner.crop(), false);
        owner.setDefault(owner.classesCol(), "");
        owner.setDefault(owner.topK(), 5);
        owner.setDefault(owner.detectionsCol(), "");
        owner.setDefault(owner.threshold(), 0.5);
        owner.setDefault(owner.labels(), new String[0]);
    }

    /** Columns by blob, in order, from entries {@code blob} or {@code blob=column}. */
    static Map<String, String> columns(String... entries) {
        Map<String, String> columns = new LinkedHashMap<>();
        for (String entry : entries) {
            String[] names = entry.split("=", 2);
            if (columns.put(names[0], names[names.length - 1]) != null) {
                throw new IllegalArgumentException("the blob '" + names[0] + "' is named twice in "
                    + Arrays.toString(entries));
            }
        }
        return columns;
    }
}
