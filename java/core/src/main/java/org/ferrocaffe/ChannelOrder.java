package org.ferrocaffe;

/** The bytes of one pixel, in the order in which they lie in memory. Alpha is ignored. */
public enum ChannelOrder {
    /** One byte, such as a camera's luminance plane. */
    GRAY,
    /** Blue, green, red: OpenCV's order. */
    BGR,
    /** Red, green, blue. */
    RGB,
    /** Blue, green, red, alpha. */
    BGRA,
    /** Red, green, blue, alpha: Android's {@code ARGB_8888}. */
    RGBA,
    /** Alpha, red, green, blue. */
    ARGB,
    /** Alpha, blue, green, red. */
    ABGR;

    int bytes() {
        return this == GRAY ? 1 : name().length();
    }
}
