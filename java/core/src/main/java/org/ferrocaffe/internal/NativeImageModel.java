package org.ferrocaffe.internal;

import java.util.function.Supplier;

/**
 * The library's classifier or detector. It asks for photos until it gets null. Its answer for each is an exception, or
 * an {@code Object[]} of the numbers and the labels of its results. The numbers start with its height and width.
 */
public final class NativeImageModel extends Handle {
    NativeImageModel(long id) {
        super(id, null);
    }

    /** A result's numbers are the class and the score. */
    public native Object[] classify(Supplier<NativePhoto> photos, int count);

    /** A result's numbers are the class, the score, left, top, right and bottom. */
    public native Object[] detect(Supplier<NativePhoto> photos, float threshold);
}
