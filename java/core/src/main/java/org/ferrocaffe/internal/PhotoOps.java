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

    /** The pixels' channels are interleaved, blue first. */
    public Resource wrap(byte[] pixels, int channels, int height, int width) {
        return new Resource(wrapPhoto(pixels, channels, height, width));
    }

    /** For each caption there are five numbers: left, top, right, bottom and the class. */
    public native byte[] draw(byte[] file, int[] boxes, String[] captions, String format);

    native long newPreprocessor(int[] shape);

    private native long wrapPhoto(byte[] pixels, int channels, int height, int width);
}
