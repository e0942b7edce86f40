package org.ferrocaffe;

import java.awt.image.BufferedImage;
import java.nio.file.Path;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativePreprocessor;
import org.ferrocaffe.internal.Services;

/**
 * Turns an image into a tensor as Caffe's data layers do in the TEST phase: resize as OpenCV does, crop the centre,
 * subtract the mean, multiply by the scale. Values start from 0 to 255, and the channels are blue, green, red.
 *
 * <p>It is immutable, and any number of threads may use it: each {@code with} method returns a changed copy. Only
 * {@link #apply(BufferedImage)} needs the module {@code java.desktop}.
 */
public final class Preprocessing {
    final NativePreprocessor steps;
    /** Of the result: a batch of one. */
    private final int[] shape;

    private Preprocessing(NativePreprocessor steps, int... shape) {
        this.steps = steps;
        this.shape = shape;
    }

    /**
     * Returns the preprocessing that only resizes. {@link Model#preprocessing()} takes the sizes from a model.
     *
     * @throws ShapeException unless there are 1 or 3 channels and the sizes are positive
     */
    public static Preprocessing of(int channels, int height, int width) {
        return new Preprocessing(NativePreprocessor.of(channels, height, width), 1, channels, height, width);
    }

    /**
     * Resizes to this larger size first, and then crops the centre: 256 x 256 for most ImageNet models. Of a mean
     * image of another size, each channel's mean is used.
     *
     * @throws ShapeException if it is smaller than the result
     */
    public Preprocessing withResize(int height, int width) {
        return new Preprocessing(steps.withResize(height, width), shape);
    }

    /** Keeps the image's proportions when resizing, and cuts off what sticks out, like blobFromImage's crop. */
    public Preprocessing withCrop() {
        return new Preprocessing(steps.withKeptProportions(), shape);
    }

    /** Subtracts one value, or one for each channel in the result's order, like Caffe's {@code mean_value}. */
    public Preprocessing withMean(float... values) {
        return new Preprocessing(steps.withMean(values), shape);
    }

    /** Does what {@link #withMeanFile} does, with an image of channels, height and width. */
    public Preprocessing withMean(Tensor image) {
        return new Preprocessing(steps.withMeanImage(image.toArray(), image.shape(), "the mean image"), shape);
    }

    /**
     * Subtracts the image in a binaryproto or NumPy file, like Caffe's {@code mean_file}, and resizes to its size.
     * If it is smaller than the result, each channel's mean is used instead.
     *
     * @throws ShapeException if it has other channels than the result
     */
    public Preprocessing withMeanFile(Path binaryproto) {
        try (NativeBlob blob = Services.get().readBlob(Sources.localName(binaryproto))) {
            float[] values = blob.toArray(NativeBlob.Part.DATA);
            return new Preprocessing(steps.withMeanImage(values, blob.shape(), binaryproto.toString()), shape);
        }
    }

    /** Multiplies by one factor, or by one for each channel in the result's order, after subtracting the mean. */
    public Preprocessing withScale(float... factors) {
        return new Preprocessing(steps.withScale(factors), shape);
    }

    /** Orders the channels red, green, blue, for models that were converted from other frameworks. */
    public Preprocessing withRgbOrder() {
        return new Preprocessing(steps.withRgbOrder(), shape);
    }

    /**
     * Refuses an image with more pixels before decoding it, whatever the setting {@code ferrocaffe.max_pixels} says.
     *
     * @throws IllegalArgumentException unless the limit is from 1 to 2<sup>28</sup>
     */
    public Preprocessing withMaxPixels(int pixels) {
        return new Preprocessing(steps.withMaxPixels(pixels), shape);
    }

    /**
     * Chooses whether a {@link Classifier} or a {@link Detector} has its GPU decode JPEG files, whatever the setting
     * {@code ferrocaffe.decoder} says. That gives nvJPEG's pixels instead of OpenCV's.
     */
    public Preprocessing withGpuDecoder(boolean isOnGpu) {
        return new Preprocessing(steps.withGpuDecoder(isOnGpu), shape);
    }

    /**
     * Decodes an image file as OpenCV does, and returns a batch of one.
     *
     * @throws FileException if it is unreadable, not an image, or truncated so that pixels are missing
     */
    public Tensor apply(Path file) {
        return apply(Photo.of(file));
    }

    /** Does what {@link #apply(Path)} does, with the contents of the file. */
    public Tensor apply(byte[] file) {
        return apply(Photo.of(file));
    }

    /** Returns a batch of one. Transparency is ignored, as in Caffe. */
    public Tensor apply(BufferedImage image) {
        return apply(Pixels.wrap(image));
    }

    /** Does what {@link #apply(Path)} does, with a photo in any form. */
    public Tensor apply(Photo photo) {
        return Tensor.of(steps.apply(photo.toNative()), shape);
    }
}
