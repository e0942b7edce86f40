package org.ferrocaffe.internal;

/** The library's preprocessor. It is immutable, and is left to the garbage collector. */
public final class NativePreprocessor extends Handle {
    /** As the top and the left of a crop, it takes the centre. */
    public static final int CENTRE = -1;

    private NativePreprocessor(long id) {
        super(id, null);
    }

    public static NativePreprocessor of(int channels, int height, int width) {
        return new NativePreprocessor(PhotoOps.get().newPreprocessor(new int[] {channels, height, width}));
    }

    public NativePreprocessor withResize(int... heightAndWidth) {
        return new NativePreprocessor(copyWithResize(heightAndWidth));
    }

    public NativePreprocessor withKeptProportions() {
        return new NativePreprocessor(copyWithKeptProportions());
    }

    public NativePreprocessor withMean(float[] values) {
        return new NativePreprocessor(copyWithMean(values));
    }

    /** Photos are resized to its size. The source names it in messages. */
    public NativePreprocessor withMeanImage(float[] values, int[] shape, String source) {
        return new NativePreprocessor(copyWithMeanImage(values, shape, source));
    }

    public NativePreprocessor withScale(float[] factors) {
        return new NativePreprocessor(copyWithScale(factors));
    }

    public NativePreprocessor withRgbOrder() {
        return new NativePreprocessor(copyWithRgbOrder());
    }

    public NativePreprocessor withMaxPixels(int pixels) {
        return new NativePreprocessor(copyWithMaxPixels(pixels));
    }

    public NativePreprocessor withGpuDecoder(boolean isOnGpu) {
        return new NativePreprocessor(copyWithGpuDecoder(isOnGpu));
    }

    /** The upright photo. A truncated JPEG is refused, except in training, which takes what there is as Caffe does. */
    public Resource decode(byte[] file, String source, boolean trains) {
        return new Resource(decodePhoto(file, source, trains));
    }

    /** All the steps, with the centre crop. */
    public native float[] apply(NativePhoto photo);

    /** The first step. The result has one channel after another. */
    public native byte[] resize(Resource photo);

    /** The other steps, from a part of one array to a part of another. */
    public native void normalize(byte[] planes, int start, int top, int left, boolean mirror, float[] out, int at);

    private native long copyWithResize(int[] size);

    private native long copyWithKeptProportions();

    private native long copyWithMean(float[] values);

    private native long copyWithMeanImage(float[] values, int[] shape, String source);

    private native long copyWithScale(float[] factors);

    private native long copyWithRgbOrder();

    private native long copyWithMaxPixels(int pixels);

    private native long copyWithGpuDecoder(boolean isOnGpu);

    private native long decodePhoto(byte[] file, String source, boolean trains);
}
