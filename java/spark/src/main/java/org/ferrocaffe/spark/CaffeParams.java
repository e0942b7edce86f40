package org.ferrocaffe.spark;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.ml.param.BooleanParam;
import org.apache.spark.ml.param.DoubleArrayParam;
import org.apache.spark.ml.param.DoubleParam;
import org.apache.spark.ml.param.IntArrayParam;
import org.apache.spark.ml.param.IntParam;
import org.apache.spark.ml.param.Param;
import org.apache.spark.ml.param.Params;
import org.apache.spark.ml.param.StringArrayParam;
import org.ferrocaffe.internal.PhotoOps;

/**
 * The parameters that {@link CaffeModel} and {@link CaffeEstimator} share. An estimator hands them on to its model.
 *
 * @param <T> the class that the setters return
 */
public interface CaffeParams<T extends CaffeParams<T>> extends Params {
    /** Entries {@code blob=column}. An input without one reads the column of its own name. */
    default StringArrayParam inputCols() {
        return new StringArrayParam(this, "inputCols", "blob=column, for inputs that are not named like their column");
    }

    /** Entries {@code blob} or {@code blob=column}. By default the net's outputs, less its losses and accuracies. */
    default StringArrayParam outputCols() {
        return new StringArrayParam(this, "outputCols", "the blobs to add, each as blob or blob=column");
    }

    /** The type of the added columns: {@code vector}, the default, or {@code array} of floats. */
    default Param<String> outputType() {
        return Settings.choice(this, "outputType", "the type of the added columns", "vector", "array");
    }

    /**
     * A column for the index of the first output's largest value, or for its only value, as a double. By default an
     * estimator's is {@code prediction}, and a model from files has none.
     */
    default Param<String> predictionCol() {
        return new Param<>(uid(), "predictionCol", "a column for the index of the first output's largest value");
    }

    /** A column for the likeliest classes of photos, as {@code column} or {@code blob=column}. None by default. */
    default Param<String> classesCol() {
        return new Param<>(uid(), "classesCol", "a column for the likeliest classes, as column or blob=column");
    }

    /** How many classes that column holds; 5 by default. */
    default IntParam topK() {
        return Settings.positive(this, "topK", "the number of classes in classesCol");
    }

    /** A column for the objects in photos, as {@code column} or {@code blob=column}. None by default. */
    default Param<String> detectionsCol() {
        return new Param<>(uid(), "detectionsCol", "a column for the objects found, as column or blob=column");
    }

    /** The least score of a detection; 0.5 by default. */
    default DoubleParam threshold() {
        return Settings.notNegative(this, "threshold", "the least score of a detection");
    }

    /** The names of the classes, by index. By default their numbers. */
    default StringArrayParam labels() {
        return new StringArrayParam(this, "labels", "the names of the classes, by index");
    }

    /** The rows that are scored at once; 32 by default. Set on an estimator, it is also each worker's batch. */
    default IntParam batchSize() {
        return Settings.positive(this, "batchSize", "the rows scored at once; if set, also those of a training step");
    }

    /** What a null or unreadable row does: {@code error}, the default; {@code skip}; or {@code keep}, with nulls. */
    default Param<String> handleInvalid() {
        return Settings.choice(this, "handleInvalid", "what to do with a null or unreadable row", "error", "skip",
            "keep");
    }

    /** {@code auto}, the default, is the GPU that Spark gave the task or else the CPU; {@code cpu}; {@code gpu}. */
    default Param<String> device() {
        return Settings.choice(this, "device", "where tasks run", "auto", "cpu", "gpu");
    }

    /** {@code auto}, the default, leaves it to the executor's settings; or a {@code Precision} in lower case. */
    default Param<String> precision() {
        return Settings.choice(this, "precision", "the arithmetic of products", "auto",
            "fp32", "tf32", "bf16", "fp16", "int8");
    }

    /** The height and width of the net's first input. By default the definition's. */
    default IntArrayParam inputSize() {
        return new IntArrayParam(this, "inputSize", "the height and width of the first input, in place of the net's");
    }

    /** Whether images keep their proportions, and what sticks out is cut off. By default they are stretched. */
    default BooleanParam crop() {
        return new BooleanParam(this, "crop", "whether resizing keeps the proportions and cuts off what sticks out");
    }

    /** The height and width to which images are resized before the input's size is cropped. By default the input's. */
    default IntArrayParam resize() {
        return new IntArrayParam(this, "resize", "the height and width of images before they are cropped");
    }

    /** What is subtracted from images: one value, one for each channel, or a whole resized image. */
    default DoubleArrayParam mean() {
        return new DoubleArrayParam(this, "mean", "what is subtracted from the pixels, which are from 0 to 255");
    }

    /** What images are then multiplied by: one factor, or one for each channel. */
    default DoubleArrayParam scale() {
        return new DoubleArrayParam(this, "scale", "what the pixels are multiplied by, after the mean is subtracted");
    }

    /** Whether the net takes red, green, blue instead of Caffe's blue, green, red. */
    default BooleanParam rgb() {
        return new BooleanParam(this, "rgb", "whether the channels are red, green, blue instead of blue, green, red");
    }

    /** Makes one input read a column. */
    default T setInputCol(String blob, String column) {
        List<String> entries = new ArrayList<>(Arrays.asList(getInputCols()));
        entries.removeIf(entry -> entry.startsWith(blob + "="));
        entries.add(blob + "=" + column);
        return setInputCols(entries.toArray(new String[0]));
    }

    /** Adds one blob to the outputs, as a column. */
    default T setOutputCol(String blob, String column) {
        List<String> entries = new ArrayList<>(Arrays.asList(getOutputCols()));
        entries.removeIf(entry -> entry.equals(blob) || entry.startsWith(blob + "="));
        entries.add(blob + "=" + column);
        return setOutputCols(entries.toArray(new String[0]));
    }

    /** Sets {@link #mean()} and {@link #resize()} from a binaryproto file, at any Hadoop path. */
    default T setMeanFile(String path) {
        return Images.setMeanFile(this, HadoopFiles.onDriver(), path);
    }

    /** Sets {@link #labels()} from a file with a name on each line, or SSD's label map, at any Hadoop path. */
    default T setLabelsFile(String path) {
        return setLabels(PhotoOps.get().parseLabels(HadoopFiles.onDriver().read(path), path));
    }

    /** Sets {@link #inputCols()}. */
    default T setInputCols(String... values) {
        return Settings.with(this, inputCols(), values.clone());
    }

    /** Returns {@link #inputCols()}. */
    default String[] getInputCols() {
        return getOrDefault(inputCols()).clone();
    }

    /** Sets {@link #outputCols()}. */
    default T setOutputCols(String... values) {
        return Settings.with(this, outputCols(), values.clone());
    }

    /** Returns {@link #outputCols()}. */
    default String[] getOutputCols() {
        return getOrDefault(outputCols()).clone();
    }

    /** Sets {@link #outputType()}. */
    default T setOutputType(String value) {
        return Settings.with(this, outputType(), value);
    }

    /** Returns {@link #outputType()}. */
    default String getOutputType() {
        return getOrDefault(outputType());
    }

    /** Sets {@link #predictionCol()}. */
    default T setPredictionCol(String value) {
        return Settings.with(this, predictionCol(), value);
    }

    /** Returns {@link #predictionCol()}. */
    default String getPredictionCol() {
        return getOrDefault(predictionCol());
    }

    /** Sets {@link #batchSize()}. */
    default T setBatchSize(int value) {
        return Settings.with(this, batchSize(), value);
    }

    /** Returns {@link #batchSize()}. */
    default int getBatchSize() {
        return (Integer) getOrDefault(batchSize());
    }

    /** Sets {@link #handleInvalid()}. */
    default T setHandleInvalid(String value) {
        return Settings.with(this, handleInvalid(), value);
    }

    /** Returns {@link #handleInvalid()}. */
    default String getHandleInvalid() {
        return getOrDefault(handleInvalid());
    }

    /** Sets {@link #device()}. */
    default T setDevice(String value) {
        return Settings.with(this, device(), value);
    }

    /** Returns {@link #device()}. */
    default String getDevice() {
        return getOrDefault(device());
    }

    /** Sets {@link #precision()}. */
    default T setPrecision(String value) {
        return Settings.with(this, precision(), value);
    }

    /** Returns {@link #precision()}. */
    default String getPrecision() {
        return getOrDefault(precision());
    }

    /** Sets {@link #resize()}. */
    default T setResize(int... values) {
        return Settings.with(this, resize(), values.clone());
    }

    /** Returns {@link #resize()}. */
    default int[] getResize() {
        return getOrDefault(resize()).clone();
    }

    /** Sets {@link #mean()}. */
    default T setMean(double... values) {
        return Settings.with(this, mean(), values.clone());
    }

    /** Returns {@link #mean()}. */
    default double[] getMean() {
        return getOrDefault(mean()).clone();
    }

    /** Sets {@link #scale()}. */
    default T setScale(double... values) {
        return Settings.with(this, scale(), values.clone());
    }

    /** Returns {@link #scale()}. */
    default double[] getScale() {
        return getOrDefault(scale()).clone();
    }

    /** Sets {@link #rgb()}. */
    default T setRgb(boolean value) {
        return Settings.with(this, rgb(), value);
    }

    /** Returns {@link #rgb()}. */
    default boolean getRgb() {
        return (Boolean) getOrDefault(rgb());
    }

    /** Sets {@link #inputSize()}. */
    default T setInputSize(int... values) {
        return Settings.with(this, inputSize(), values.clone());
    }

    /** Returns {@link #inputSize()}. */
    default int[] getInputSize() {
        return getOrDefault(inputSize()).clone();
    }

    /** Sets {@link #crop()}. */
    default T setCrop(boolean value) {
        return Settings.with(this, crop(), value);
    }

    /** Returns {@link #crop()}. */
    default boolean getCrop() {
        return (Boolean) getOrDefault(crop());
    }

    /** Sets {@link #classesCol()}. */
    default T setClassesCol(String value) {
        return Settings.with(this, classesCol(), value);
    }

    /** Returns {@link #classesCol()}. */
    default String getClassesCol() {
        return getOrDefault(classesCol());
    }

    /** Sets {@link #topK()}. */
    default T setTopK(int value) {
        return Settings.with(this, topK(), value);
    }

    /** Returns {@link #topK()}. */
    default int getTopK() {
        return (Integer) getOrDefault(topK());
    }

    /** Sets {@link #detectionsCol()}. */
    default T setDetectionsCol(String value) {
        return Settings.with(this, detectionsCol(), value);
    }

    /** Returns {@link #detectionsCol()}. */
    default String getDetectionsCol() {
        return getOrDefault(detectionsCol());
    }

    /** Sets {@link #threshold()}. */
    default T setThreshold(double value) {
        return Settings.with(this, threshold(), value);
    }

    /** Returns {@link #threshold()}. */
    default double getThreshold() {
        return (Double) getOrDefault(threshold());
    }

    /** Sets {@link #labels()}. */
    default T setLabels(String... values) {
        return Settings.with(this, labels(), values.clone());
    }

    /** Returns {@link #labels()}. */
    default String[] getLabels() {
        return getOrDefault(labels()).clone();
    }
}
