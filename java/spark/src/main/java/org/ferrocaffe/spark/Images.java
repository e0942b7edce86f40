package org.ferrocaffe.spark;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.apache.spark.ml.image.ImageSchema;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.types.BinaryType;
import org.apache.spark.sql.types.DataType;
import org.ferrocaffe.FileException;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.internal.NativeBlob;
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
    private final boolean trains;
    private final boolean mirror;

    Images(int[] shape, CaffeParams<?> params) {
        if (shape.length != 4 || shape[1] != 1 && shape[1] != 3) {
            throw new ShapeException("images need an input with four axes and 1 or 3 channels, not "
                + Arrays.toString(shape));
        }
        channels = shape[1];
        height = shape[2];
        width = shape[3];
        resized = params.getResize().length == 0 ? new int[] {height, width} : params.getResize();
        if (resized.length != 2 || resized[0] < height || resized[1] < width) {
            throw new ShapeException("resize is " + Arrays.toString(resized) + ", but must be a height and a width of "
                + "at least " + height + " and " + width);
        }
        mean = spread("mean", params.getMean(), params.getMean().length == bytes() ? bytes() : channels);
        scale = spread("scale", params.getScale(), channels);
        rgb = params.getRgb();
        trains = params instanceof CaffeEstimator;
        mirror = trains && ((CaffeEstimator) params).getMirror();
    }

    static boolean takes(DataType type) {
        return type instanceof BinaryType || DataType.equalsIgnoreNullability(type, ImageSchema.columnSchema());
    }

    static <T extends CaffeParams<T>> T setMeanFile(CaffeParams<T> params, String path) {
        try (HadoopFiles.Scratch folder = new HadoopFiles.Scratch();
            NativeBlob blob = Services.get().readBlob(HadoopFiles.onDriver().download(path, folder))) {
            int[] axes = blob.shape();
            if (axes.length != 3 && (axes.length != 4 || axes[0] != 1)) {
                throw new ShapeException(path + " has shape " + Arrays.toString(axes) + ", not an image's");
            }
            float[] values = blob.toArray(NativeBlob.Part.DATA);
            return params.setResize(axes[axes.length - 2], axes[axes.length - 1])
                .setMean(IntStream.range(0, values.length).mapToDouble(index -> values[index]).toArray());
        }
    }

    private float[] spread(String name, double[] given, int count) {
        if (given.length != 1 && given.length != count) {
            throw new ShapeException(name + " has " + given.length + " values, but the images have " + channels
                + " channels of " + resized[0] + " x " + resized[1]);
        }
        float[] values = new float[count];
        for (int index = 0; index < count; index++) {
            values[index] = (float) given[index % given.length];
        }
        return values;
    }

    @Override
    public int bytes() {
        return Math.multiplyExact(channels, Math.multiplyExact(resized[0], resized[1]));
    }

    @Override
    public void pack(Object value, ByteBuffer record) {
        try (Resource photo = value instanceof byte[] ? decode((byte[]) value) : wrap((Row) value)) {
            record.put(PhotoOps.get().resize(photo, resized[0], resized[1], false));
        }
    }

    private Resource decode(byte[] file) {
        return trains ? PhotoOps.get().decodeForTraining(file, "its value", channels == 3)
            : PhotoOps.get().decode(file, "its value", channels == 3);
    }

    private Resource wrap(Row image) {
        if (IntStream.of(1, 2, 3, 5).anyMatch(image::isNullAt) || ImageSchema.getHeight(image) < 1) {
            throw new FileException("Spark could not decode the image " + ImageSchema.getOrigin(image));
        }
        int rows = ImageSchema.getHeight(image);
        int columns = ImageSchema.getWidth(image);
        int given = ImageSchema.getNChannels(image);
        byte[] pixels = ImageSchema.getData(image);
        if (given != 1 && given != 3 && given != 4 || (long) given * rows * columns != pixels.length) {
            throw new ShapeException("the image " + ImageSchema.getOrigin(image) + " has " + pixels.length
                + " bytes for " + given + " channels of " + rows + " x " + columns);
        }
        return PhotoOps.get().wrap(given == channels ? pixels : recoloured(pixels, given), channels, rows, columns);
    }

    /** Transparency is ignored, and grey is the luma of BT.601, as in OpenCV. */
    private byte[] recoloured(byte[] pixels, int given) {
        byte[] result = new byte[Math.multiplyExact(pixels.length / given, channels)];
        for (int from = 0, to = 0; to < result.length; from += given) {
            if (channels == 1) {
                int luma = 1868 * (pixels[from] & 0xff) + 9617 * (pixels[from + 1] & 0xff)
                    + 4899 * (pixels[from + 2] & 0xff);
                result[to++] = (byte) (luma + (1 << 13) >> 14);
            } else {
                for (int channel = 0; channel < channels; channel++) {
                    result[to++] = pixels[from + channel % given];
                }
            }
        }
        return result;
    }

    @Override
    public void unpack(ByteBuffer record, float[] batch, int start, SplittableRandom random) {
        int top = random == null ? (resized[0] - height) / 2 : random.nextInt(resized[0] - height + 1);
        int left = random == null ? (resized[1] - width) / 2 : random.nextInt(resized[1] - width + 1);
        int direction = random != null && mirror && random.nextBoolean() ? -1 : 1;
        int plane = resized[0] * resized[1];
        byte[] pixels = record.array();
        for (int channel = 0; channel < channels; channel++) {
            int source = record.position() + (rgb ? channels - 1 - channel : channel) * plane;
            for (int row = 0; row < height; row++) {
                int first = (top + row) * resized[1] + left;
                int to = start + (channel * height + row) * width + (direction < 0 ? width - 1 : 0);
                for (int at = first; at < first + width; at++, to += direction) {
                    float offset = mean[mean.length > channels ? channel * plane + at : channel];
                    batch[to] = ((pixels[source + at] & 0xff) - offset) * scale[channel];
                }
            }
        }
        record.position(record.position() + bytes());
    }
}
