package org.ferrocaffe.spark;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.apache.spark.ml.image.ImageSchema;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.types.BinaryType;
import org.apache.spark.sql.types.DataType;
import org.ferrocaffe.ChannelOrder;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Photo;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.Tensor;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativePreprocessor;
import org.ferrocaffe.internal.PhotoOps;
import org.ferrocaffe.internal.Resource;
import org.ferrocaffe.internal.Services;

/** Image files and Spark's image schema, treated as Caffe's data layers do. They are stored resized, as planes. */
final class Images implements Form {
    private static final long serialVersionUID = 1;

    private final int channels;
    private final int height;
    private final int width;
    /** Before the crop: height, width. */
    private final int[] resized;
    /** For each channel, or for each resized pixel. */
    private final float[] mean;
    private final float[] scale;
    private final boolean rgb;
    private final boolean keepsProportions;
    private final boolean trains;
    private final boolean mirror;
    /** Each JVM makes its own from the fields above. */
    private transient volatile NativePreprocessor steps;

    Images(int[] shape, CaffeParams<?> params) {
        if (shape.length != 4) {
            throw new ShapeException("images need an input with four axes, not " + Arrays.toString(shape));
        }
        channels = shape[1];
        height = shape[2];
        width = shape[3];
        resized = params.getResize().length == 0 ? new int[] {height, width} : params.getResize();
        if (resized.length != 2) {
            throw new ShapeException("resize is " + Arrays.toString(resized) + ", but must be a height and a width");
        }
        mean = floats(params.getMean());
        scale = floats(params.getScale());
        rgb = params.getRgb();
        keepsProportions = params.getCrop();
        trains = params instanceof CaffeEstimator;
        mirror = trains && ((CaffeEstimator) params).getMirror();
        try {
            steps();
        } catch (IllegalArgumentException e) {
            throw new ShapeException(e.getMessage() + " of " + resized[0] + " x " + resized[1]);
        }
    }

    static boolean takes(DataType type) {
        return type instanceof BinaryType || DataType.equalsIgnoreNullability(type, ImageSchema.columnSchema());
    }

    static <T extends CaffeParams<T>> T setMeanFile(CaffeParams<T> params, HadoopFiles files, String path) {
        try (HadoopFiles.Scratch folder = new HadoopFiles.Scratch();
            NativeBlob blob = Services.get().readBlob(files.download(path, folder))) {
            int[] axes = blob.shape();
            if (axes.length != 3 && (axes.length != 4 || axes[0] != 1)) {
                throw new ShapeException(path + " has shape " + Arrays.toString(axes) + ", not an image's");
            }
            float[] values = blob.toArray(NativeBlob.Part.DATA);
            return params.setResize(axes[axes.length - 2], axes[axes.length - 1])
                .setMean(IntStream.range(0, values.length).mapToDouble(index -> values[index]).toArray());
        }
    }

    /** The parameters that decide what becomes of an image. */
    static Object[] settings(CaffeParams<?> params) {
        return new Object[] {params.getResize(), params.getCrop(), params.getMean(), params.getScale(),
            params.getRgb()};
    }

    private static float[] floats(double[] given) {
        float[] values = new float[given.length];
        for (int index = 0; index < values.length; index++) {
            values[index] = (float) given[index];
        }
        return values;
    }

    private NativePreprocessor steps() {
        if (steps == null) {
            NativePreprocessor made = NativePreprocessor.of(channels, height, width).withResize(resized);
            made = mean.length == bytes()
                ? made.withMeanImage(mean, new int[] {channels, resized[0], resized[1]}, "mean")
                : made.withMean(mean);
            made = keepsProportions ? made.withKeptProportions() : made;
            steps = (rgb ? made.withRgbOrder() : made).withScale(scale);
        }
        return steps;
    }

    /** The same steps, for a classifier or a detector. */
    Preprocessing preprocessing() {
        Preprocessing made = Preprocessing.of(channels, height, width).withResize(resized[0], resized[1]);
        made = mean.length == bytes() ? made.withMean(Tensor.of(mean, channels, resized[0], resized[1]))
            : made.withMean(mean);
        made = keepsProportions ? made.withCrop() : made;
        return (rgb ? made.withRgbOrder() : made).withScale(scale);
    }

    static Photo photo(Object value) {
        return value instanceof byte[] ? Photo.of((byte[]) value, "its value")
            : new Decoded((InternalRow) value).toPhoto();
    }

    @Override
    public int bytes() {
        return Math.multiplyExact(channels, Math.multiplyExact(resized[0], resized[1]));
    }

    @Override
    public void pack(Object value, ByteBuffer record) {
        try (Resource photo = value instanceof byte[] ? steps().decode((byte[]) value, "its value", trains)
            : new Decoded((InternalRow) value).wrap()) {
            record.put(steps().resize(photo));
        }
    }

    /** A checked value of Spark's image schema. */
    private static final class Decoded {
        private static final int ORIGIN = 0;
        private static final int HEIGHT = 1;
        private static final int WIDTH = 2;
        private static final int CHANNELS = 3;
        private static final int DATA = 5;

        private final int rows;
        private final int columns;
        private final int channels;
        private final byte[] pixels;

        Decoded(InternalRow image) {
            Object origin = image.isNullAt(ORIGIN) ? null : image.getUTF8String(ORIGIN);
            if (IntStream.of(HEIGHT, WIDTH, CHANNELS, DATA).anyMatch(image::isNullAt) || image.getInt(HEIGHT) < 1) {
                throw new FileException("Spark could not decode the image " + origin);
            }
            rows = image.getInt(HEIGHT);
            columns = image.getInt(WIDTH);
            channels = image.getInt(CHANNELS);
            pixels = image.getBinary(DATA);
            if (channels != 1 && channels != 3 && channels != 4 || (long) channels * rows * columns != pixels.length) {
                throw new ShapeException("the image " + origin + " has " + pixels.length + " bytes for " + channels
                    + " channels of " + rows + " x " + columns);
            }
        }

        Photo toPhoto() {
            ChannelOrder order =
                channels == 1 ? ChannelOrder.GRAY : channels == 3 ? ChannelOrder.BGR : ChannelOrder.BGRA;
            return Photo.of(ByteBuffer.wrap(pixels), rows, columns, columns * channels, order);
        }

        Resource wrap() {
            return PhotoOps.get().wrap(pixels, channels, rows, columns);
        }
    }

    @Override
    public void unpack(ByteBuffer record, float[] batch, int start, SplittableRandom random) {
        int top = random == null ? NativePreprocessor.CENTRE : random.nextInt(resized[0] - height + 1);
        int left = random == null ? NativePreprocessor.CENTRE : random.nextInt(resized[1] - width + 1);
        boolean flips = random != null && mirror && random.nextBoolean();
        steps().normalize(record.array(), record.position(), top, left, flips, batch, start);
        record.position(record.position() + bytes());
    }
}
