package org.ferrocaffe.spark;

import java.util.Arrays;
import org.apache.spark.ml.param.ParamMap;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.internal.DefinitionOps;

/** One phase of an estimator's net. A Data or ImageData layer becomes an input, and its transformation parameters. */
final class FedNet {
    final byte[] definition;
    /** The estimator's, completed by what the data layer says. */
    final CaffeEstimator params;
    final boolean hadDataLayer;

    FedNet(byte[] net, byte[] solver, boolean test, CaffeEstimator given, StructType schema) {
        params = given.copy(new ParamMap());
        String[] fields = DefinitionOps.get().imageLayer(net, solver, test);
        hadDataLayer = fields.length > 0;
        int[] sample = hadDataLayer ? adopt(fields, schema) : new int[0];
        definition = DefinitionOps.get().fedNet(net, solver, test, sample);
    }

    /** Returns the channels, height and width of a sample before it is cropped. */
    private int[] adopt(String[] fields, StructType schema) {
        String name = Settings.columns(params.getInputCols()).getOrDefault(fields[0], fields[0]);
        StructField column = schema.fields()[Feed.requiredPosition(schema, fields[0], name)];
        int[] sample = column.metadata().contains(Lmdb.SHAPE)
            ? Arrays.stream(column.metadata().getLongArray(Lmdb.SHAPE)).mapToInt(Math::toIntExact).toArray()
            : new int[3];
        int[] stated = Arrays.stream(fields, 1, 4).mapToInt(Integer::parseInt).toArray();
        Arrays.setAll(sample, axis -> stated[axis] > 0 ? stated[axis] : sample[axis]);
        if (!Images.takes(column.dataType()) && Boolean.parseBoolean(fields[4])) {
            throw new DefinitionException("the data layer of '" + fields[0] + "' has a transform_param, which applies "
                + "only to images, but the column '" + name + "' is of type " + column.dataType().simpleString());
        }
        if (!params.isSet(params.scale())) {
            params.setScale(Double.parseDouble(fields[5]));
        }
        if (!params.isSet(params.mirror())) {
            params.setMirror(Boolean.parseBoolean(fields[6]));
        }
        if (!params.isSet(params.mean()) && !fields[7].isEmpty()) {
            params.setMeanFile(fields[7]);
        } else if (!params.isSet(params.mean()) && fields.length > 8) {
            params.setMean(Arrays.stream(fields, 8, fields.length).mapToDouble(Double::parseDouble).toArray());
        }
        int[] resize = params.getResize();
        System.arraycopy(resize, 0, sample, 1, Math.min(2, resize.length));
        if (Arrays.stream(sample).anyMatch(length -> length < 1)) {
            throw new DefinitionException("the data layer of '" + fields[0] + "' does not tell the shape of its "
                + "samples, nor does the column '" + name + "', as one from Lmdb.read would: make it an Input layer");
        }
        params.setResize(sample[1], sample[2]);
        return sample;
    }
}
