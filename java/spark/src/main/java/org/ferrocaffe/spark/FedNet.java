package org.ferrocaffe.spark;

import java.util.Arrays;
import org.apache.spark.ml.param.ParamMap;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.DefinitionException;
import org.ferrocaffe.internal.DefinitionOps;
import org.ferrocaffe.internal.ImageLayer;

/** One phase of an estimator's net. A Data or ImageData layer becomes an input, and its transformation parameters. */
final class FedNet {
    final byte[] definition;
    /** The estimator's, completed by what the data layer says. */
    final CaffeEstimator params;
    final boolean hadDataLayer;

    FedNet(byte[] net, byte[] solver, boolean test, CaffeEstimator given, StructType schema, HadoopFiles files) {
        params = given.copy(new ParamMap());
        ImageLayer layer = DefinitionOps.get().imageLayer(net, solver, test);
        hadDataLayer = layer != null;
        int[] sample = hadDataLayer ? adopt(layer, schema, files) : new int[0];
        byte[] fed = Outline.sized(DefinitionOps.get().fedNet(net, solver, test, sample), params);
        definition = !test && params.isSet(params.batchSize())
            ? DefinitionOps.get().withBatchSize(fed, params.getBatchSize()) : fed;
    }

    /** Returns the channels, height and width of a sample before it is cropped. */
    private int[] adopt(ImageLayer layer, StructType schema, HadoopFiles files) {
        String name = Settings.columns(params.getInputCols()).getOrDefault(layer.top, layer.top);
        StructField column = schema.fields()[Columns.requiredPosition(schema, layer.top, name)];
        int[] sample = column.metadata().contains(LmdbRelation.SHAPE)
            ? Arrays.stream(column.metadata().getLongArray(LmdbRelation.SHAPE)).mapToInt(Math::toIntExact).toArray()
            : new int[3];
        int[] stated = layer.sampleShape;
        Arrays.setAll(sample, axis -> stated[axis] > 0 ? stated[axis] : sample[axis]);
        if (!Images.takes(column.dataType()) && layer.hasTransform) {
            throw new DefinitionException("the data layer of '" + layer.top + "' has a transform_param, which applies "
                + "only to images, but the column '" + name + "' is of type " + column.dataType().simpleString());
        }
        if (!params.isSet(params.scale())) {
            params.setScale(layer.scale);
        }
        if (!params.isSet(params.mirror())) {
            params.setMirror(layer.mirror);
        }
        if (!params.isSet(params.mean()) && !layer.meanFile.isEmpty()) {
            Images.setMeanFile(params, files, layer.meanFile);
        } else if (!params.isSet(params.mean()) && layer.meanValues.length > 0) {
            params.setMean(layer.meanValues);
        }
        int[] resize = params.getResize();
        System.arraycopy(resize, 0, sample, 1, Math.min(2, resize.length));
        if (Arrays.stream(sample).anyMatch(length -> length < 1)) {
            throw new DefinitionException("the data layer of '" + layer.top + "' does not tell the shape of its "
                + "samples, nor does the column '" + name + "', as one from Lmdb.read would: make it an Input layer");
        }
        params.setResize(sample[1], sample[2]);
        return sample;
    }
}
