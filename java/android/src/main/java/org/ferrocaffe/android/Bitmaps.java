package org.ferrocaffe.android;

import android.graphics.Bitmap;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.IntBuffer;
import org.ferrocaffe.ChannelOrder;
import org.ferrocaffe.OutOfMemoryException;
import org.ferrocaffe.Photo;
import org.ferrocaffe.internal.HostBuffer;

/** Hands a {@link Bitmap} to a classifier, a detector or a preprocessing. */
public final class Bitmaps {
    private Bitmaps() {}

    /**
     * Copies the pixels, so the bitmap may change or be recycled afterwards. They are converted to sRGB, and
     * transparency is ignored, as in Caffe. A hardware bitmap will do.
     *
     * @throws IllegalArgumentException if the bitmap is null, recycled, or has no colours
     * @throws OutOfMemoryException if there is no room for the copy, at four bytes a pixel
     */
    public static Photo photo(Bitmap bitmap) {
        if (bitmap == null) {
            throw new IllegalArgumentException("the bitmap is null; BitmapFactory gives that for what is no image");
        }
        if (bitmap.isRecycled()) {
            throw new IllegalArgumentException("the bitmap has been recycled");
        }
        if (bitmap.getConfig() == Bitmap.Config.ALPHA_8) {
            throw new IllegalArgumentException("an ALPHA_8 bitmap has no colours");
        }
        String size = bitmap.getWidth() + " x " + bitmap.getHeight();
        if ((long) bitmap.getWidth() * bitmap.getHeight() > Integer.MAX_VALUE / Integer.BYTES) {
            throw new IllegalArgumentException("a bitmap of " + size + " is beyond the limit of 2 GiB");
        }
        if (bitmap.getConfig() == Bitmap.Config.ARGB_8888) {
            return read(bitmap);
        }
        // Only a copy of a hardware bitmap can be read.
        Bitmap readable = bitmap.copy(Bitmap.Config.ARGB_8888, false);
        if (readable == null) {
            throw new OutOfMemoryException("out of host memory: cannot copy a bitmap of " + size);
        }
        try {
            return read(readable);
        } finally {
            readable.recycle();
        }
    }

    /** The bitmap's own bytes would not do: they are premultiplied, and in its own colour space. */
    private static Photo read(Bitmap bitmap) {
        int height = bitmap.getHeight();
        int[] row = new int[bitmap.getWidth()];
        int stride = row.length * Integer.BYTES;
        ByteBuffer bytes = HostBuffer.allocateDirect(height * stride);
        IntBuffer colours = bytes.order(ByteOrder.LITTLE_ENDIAN).asIntBuffer();
        for (int y = 0; y < height; y++) {
            bitmap.getPixels(row, 0, row.length, 0, y, row.length, 1);
            colours.put(row);
        }
        return Photo.of(bytes, height, row.length, stride, ChannelOrder.BGRA);
    }
}
