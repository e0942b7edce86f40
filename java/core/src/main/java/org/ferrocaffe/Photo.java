package org.ferrocaffe;

import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.Objects;
import java.util.function.Supplier;
import org.ferrocaffe.internal.NativePhoto;

/**
 * An image to classify, to search or to preprocess: a file, the contents of one, or raw pixels.
 *
 * <p>It only refers to those, which are read by each call that is given the photo. It needs no closing.
 */
public final class Photo {
    private final Supplier<NativePhoto> source;

    private Photo(Supplier<NativePhoto> source) {
        this.source = source;
    }

    /** Returns the photo in an image file. */
    public static Photo of(Path file) {
        String name = file.toString();
        // The library's threads read it, unless its name may not survive the JVM's charset for file names.
        if (Sources.isLocal(file) && name.chars().allMatch(character -> character < 0x80)) {
            return new Photo(() -> NativePhoto.file(name));
        }
        return new Photo(() -> NativePhoto.encoded(Sources.read(file), name));
    }

    /** Returns the photo in the contents of an image file. */
    public static Photo of(byte[] file) {
        return of(file, "the image in memory");
    }

    /** Returns the photo in the contents of an image file, with a name for messages. */
    public static Photo of(byte[] file, String name) {
        if (file == null || name == null) {
            throw new IllegalArgumentException("null was given for the contents or the name of an image");
        }
        return new Photo(() -> NativePhoto.encoded(file, name));
    }

    /**
     * Returns the photo whose rows of 8-bit pixels start at the buffer's present position. A direct buffer is read in
     * place, so its memory must not be freed during a call.
     *
     * @param stride the bytes from the start of one row to the start of the next
     * @throws IllegalArgumentException if a size is not positive, or the rows overlap or end beyond the buffer's limit
     */
    public static Photo of(ByteBuffer pixels, int height, int width, int stride, ChannelOrder order) {
        long row = (long) width * Objects.requireNonNull(order, "order").bytes();
        long needed = (height - 1L) * stride + row;
        if (height < 1 || width < 1 || stride < row || needed > pixels.remaining()) {
            throw new IllegalArgumentException(height + " rows of " + width + " " + order + " pixels at a stride of "
                + stride + " bytes do not fit a buffer with " + pixels.remaining() + " bytes left");
        }
        ByteBuffer own = pixels.slice();
        return new Photo(() -> NativePhoto.raw(own, (int) needed, height, width, stride, order.ordinal()));
    }

    NativePhoto toNative() {
        return source.get();
    }
}
