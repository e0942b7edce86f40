package org.ferrocaffe.internal;

import java.nio.ByteBuffer;

/** A photo as the library reads it. */
public final class NativePhoto {
    /** A file's path, or the name of its contents in messages. */
    private final String name;
    /** A file's contents, or raw pixels. */
    private final byte[] array;
    private final ByteBuffer direct;
    /** Of raw pixels: the height, the width, the stride, and the ordinal of their {@code ChannelOrder}. */
    private final int[] layout;

    private NativePhoto(String name, byte[] array, ByteBuffer direct, int[] layout) {
        this.name = name;
        this.array = array;
        this.direct = direct;
        this.layout = layout;
    }

    public static NativePhoto file(String path) {
        return new NativePhoto(path, null, null, null);
    }

    public static NativePhoto encoded(byte[] file, String name) {
        return new NativePhoto(name, file, null, null);
    }

    /** The pixels are the first {@code length} bytes of a buffer whose position is 0. */
    public static NativePhoto raw(ByteBuffer pixels, int length, int... layout) {
        if (pixels.isDirect()) {
            return new NativePhoto(null, null, pixels, layout);
        }
        if (pixels.hasArray() && pixels.array().length == length) {
            return new NativePhoto(null, pixels.array(), null, layout);
        }
        byte[] part = new byte[length];
        pixels.duplicate().get(part);
        return new NativePhoto(null, part, null, layout);
    }
}
