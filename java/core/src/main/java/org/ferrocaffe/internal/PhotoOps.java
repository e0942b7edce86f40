package org.ferrocaffe.internal;

/** Photos, the boxes drawn on them, and the names of classes. */
public final class PhotoOps {
    private static final PhotoOps INSTANCE = new PhotoOps();

    private PhotoOps() {}

    public static PhotoOps get() {
        Engine.get();
        return INSTANCE;
    }

    public native String[] parseLabels(byte[] file, String source);

    /** It is turned upright. A file whose pixels are cut off is refused. */
    public Resource decode(byte[] file, String source, boolean color) {
        return new Resource(decodePhoto(file, source, color, false));
    }

    /** Like Caffe's data layers, it takes what there is of a truncated JPEG. */
    public Resource decodeForTraining(byte[] file, String source, boolean color) {
        return new Resource(decodePhoto(file, source, color, true));
    }

    /** The pixels' channels are interleaved, blue first. */
    public Resource wrap(byte[] pixels, int channels, int height, int width) {
        return new Resource(wrapPhoto(pixels, channels, height, width));
    }

    /** Channels, height and width. */
    public native int[] shape(Resource photo);

    /** Resizes as OpenCV does. The result has one channel after another. */
    public native byte[] resize(Resource photo, int height, int width, boolean crops);

    /** For each caption there are five numbers: left, top, right, bottom and the class. */
    public native byte[] draw(byte[] file, int[] boxes, String[] captions, String format);

    private native long decodePhoto(byte[] file, String source, boolean color, boolean trains);

    private native long wrapPhoto(byte[] pixels, int channels, int height, int width);
}
