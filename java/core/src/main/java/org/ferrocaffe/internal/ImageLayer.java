package org.ferrocaffe.internal;

/** What a definition says of a Data or ImageData layer. The library makes it. */
public final class ImageLayer {
    public final String top;
    /** The channels, height and width that it imposes, with 0 for those that its files decide. */
    public final int[] sampleShape;
    public final boolean hasTransform;
    public final double scale;
    public final boolean mirror;
    public final String meanFile;
    public final double[] meanValues;

    private ImageLayer(String top, int[] sampleShape, boolean hasTransform, double scale, boolean mirror,
        String meanFile, double[] meanValues) {
        this.top = top;
        this.sampleShape = sampleShape;
        this.hasTransform = hasTransform;
        this.scale = scale;
        this.mirror = mirror;
        this.meanFile = meanFile;
        this.meanValues = meanValues;
    }
}
