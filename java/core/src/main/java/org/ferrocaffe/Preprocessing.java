package org.ferrocaffe;

import java.awt.image.BufferedImage;
import java.nio.file.Path;
import java.util.Arrays;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.PhotoOps;
import org.ferrocaffe.internal.Resource;
import org.ferrocaffe.internal.Services;

/**
 * Turns an image into a tensor as Caffe's data layers do in the TEST phase: resize as OpenCV does, crop the centre,
 * subtract the mean, multiply by the scale. Values start from 0 to 255, and the channels are blue, green, red.
 *
 * <p>It is immutable, and any number of threads may use it: each {@code with} method returns a changed copy. Only
 * {@link #apply(BufferedImage)} needs the module {@code java.desktop}.
 */
public final class Preprocessing {
    /** Of the result: channels, height, width. */
    private final int[] shape;
    /** Before the crop: height, width. */
    private final int[] resized;
    /** One value for each channel, or an image of the resized size. */
    private final Tensor mean;
    private final float[] scale;
    private final boolean rgb;
    /** Whether resizing keeps the proportions. */
    private final boolean crops;

    private Preprocessing(int[] shape, int[] resized, Tensor mean, float[] scale, boolean rgb, boolean crops) {
        if (resized[0] < shape[1] || resized[1] < shape[2]) {
            throw new ShapeException("cannot crop " + shape[1] + " x " + shape[2] + " from an image resized to "
                + resized[0] + " x " + resized[1]);
        }
        int[] whole = {shape[0], resized[0], resized[1]};
        Tensor.count(whole);
        if (mean.shape().length > 1 && !Arrays.equals(mean.shape(), whole)) {
            throw new ShapeException("the mean image has shape " + Arrays.toString(mean.shape())
                + ", but the resized image has " + Arrays.toString(whole));
        }
        this.shape = shape;
        this.resized = resized;
        this.mean = mean;
        this.scale = scale;
        this.rgb = rgb;
        this.crops = crops;
    }

    /**
     * Returns the preprocessing that only resizes. {@link Model#preprocessing()} takes the sizes from a model.
     *
     * @throws ShapeException unless there are 1 or 3 channels and the sizes are positive
     */
    public static Preprocessing of(int channels, int height, int width) {
        if (channels != 1 && channels != 3 || height < 1 || width < 1) {
            throw new ShapeException("an image has 1 or 3 channels and at least one pixel, not the shape " + channels
                + " x " + height + " x " + width);
        }
        return new Preprocessing(new int[] {channels, height, width}, new int[] {height, width},
            Tensor.of(new float[channels], channels), perChannel(channels, 1), false, false);
    }

    /**
     * Resizes to this larger size first, and then crops the centre: 256 x 256 for most ImageNet models.
     *
     * @throws ShapeException if it is smaller than the result, or differs from the size of a mean image
     */
    public Preprocessing withResize(int height, int width) {
        return new Preprocessing(shape, new int[] {height, width}, mean, scale, rgb, crops);
    }

    /** Keeps the image's proportions when resizing, and cuts off what sticks out, like blobFromImage's crop. */
    public Preprocessing withCrop() {
        return new Preprocessing(shape, resized, mean, scale, rgb, true);
    }

    /** Subtracts one value, or one for each channel in the result's order, like Caffe's {@code mean_value}. */
    public Preprocessing withMean(float... values) {
        Tensor means = Tensor.of(perChannel(shape[0], values), shape[0]);
        return new Preprocessing(shape, resized, means, scale, rgb, crops);
    }

    /**
     * Subtracts the image in a binaryproto or NumPy file, like Caffe's {@code mean_file}, and resizes to its size.
     *
     * @throws ShapeException if it has other channels than the result, or is smaller
     */
    public Preprocessing withMeanFile(Path binaryproto) {
        try (NativeBlob blob = Services.get().readBlob(Sources.localName(binaryproto))) {
            int[] axes = blob.shape();
            if (axes.length != 3 && (axes.length != 4 || axes[0] != 1)) {
                throw new ShapeException(binaryproto + " has shape " + Arrays.toString(axes) + ", not an image's");
            }
            int[] own = Arrays.copyOfRange(axes, axes.length - 3, axes.length);
            Tensor image = Tensor.of(blob.toArray(NativeBlob.Part.DATA), own);
            return new Preprocessing(shape, new int[] {own[1], own[2]}, image, scale, rgb, crops);
        }
    }

    /** Multiplies by one factor, or by one for each channel in the result's order, after subtracting the mean. */
    public Preprocessing withScale(float... factors) {
        return new Preprocessing(shape, resized, mean, perChannel(shape[0], factors), rgb, crops);
    }

    /** Orders the channels red, green, blue, for models that were converted from other frameworks. */
    public Preprocessing withRgbOrder() {
        return new Preprocessing(shape, resized, mean, scale, true, crops);
    }

    private static float[] perChannel(int channels, float... values) {
        if (values.length != 1 && values.length != channels) {
            throw new IllegalArgumentException(values.length + " values were given for " + channels + " channels");
        }
        float[] all = new float[channels];
        for (int channel = 0; channel < channels; channel++) {
            all[channel] = values[channel % values.length];
        }
        return all;
    }

    /**
     * Decodes an image file as OpenCV does, and returns a batch of one.
     *
     * @throws FileException if it is unreadable, not an image, or truncated so that pixels are missing
     */
    public Tensor apply(Path file) {
        return consume(decode(file));
    }

    /** Does what {@link #apply(Path)} does, with the contents of the file. */
    public Tensor apply(byte[] file) {
        return consume(decode(file));
    }

    /** Returns a batch of one. Transparency is ignored, as in Caffe. */
    public Tensor apply(BufferedImage image) {
        return consume(wrap(image));
    }

    int[] resultShape() {
        return new int[] {1, shape[0], shape[1], shape[2]};
    }

    Resource decode(Path file) {
        return PhotoOps.get().decode(Sources.read(file), file.toString(), shape[0] == 3);
    }

    Resource decode(byte[] file) {
        return PhotoOps.get().decode(file, "the image in memory", shape[0] == 3);
    }

    Resource wrap(BufferedImage image) {
        return PhotoOps.get().wrap(Pixels.of(image, shape[0]), shape[0], image.getHeight(), image.getWidth());
    }

    /** Prepares a photo, and closes it. */
    Tensor consume(Resource photo) {
        try (Resource open = photo) {
            return finish(PhotoOps.get().resize(open, resized[0], resized[1], crops));
        }
    }

    /** Takes a place in the result, from 0 to 1, to pixels of a photo. Axis 0 runs down, and axis 1 across. */
    float inPhoto(int[] photoShape, int axis, float place) {
        float side = photoShape[axis + 1];
        float factor = crops
            ? Math.max((float) resized[0] / photoShape[1], (float) resized[1] / photoShape[2])
            : resized[axis] / side;
        long scaled = (long) Math.rint(side * factor);
        long margin = (scaled - resized[axis]) / 2 + (resized[axis] - shape[axis + 1]) / 2;
        return Math.max(0, Math.min(side, (margin + place * shape[axis + 1]) / factor));
    }

    private Tensor finish(byte[] planes) {
        int channels = shape[0];
        int height = shape[1];
        int width = shape[2];
        int plane = resized[0] * resized[1];
        int corner = (resized[0] - height) / 2 * resized[1] + (resized[1] - width) / 2;
        float[] means = mean.buffer().array();
        boolean meanIsImage = means.length > channels;
        float[] values = new float[channels * height * width];
        int next = 0;
        for (int channel = 0; channel < channels; channel++) {
            int source = (rgb ? channels - 1 - channel : channel) * plane;
            for (int row = 0; row < height; row++) {
                int start = corner + row * resized[1];
                for (int at = start; at < start + width; at++) {
                    float offset = means[meanIsImage ? channel * plane + at : channel];
                    values[next++] = (Byte.toUnsignedInt(planes[source + at]) - offset) * scale[channel];
                }
            }
        }
        return Tensor.of(values, 1, channels, height, width);
    }
}
