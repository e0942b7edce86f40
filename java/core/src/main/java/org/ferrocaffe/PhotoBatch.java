package org.ferrocaffe;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.function.BiFunction;
import java.util.function.Supplier;
import org.ferrocaffe.internal.NativePhoto;

/**
 * Hands photos to the library as it has room for them, so that only some are copied at a time. The library holds it
 * for the call, and with it the memory of direct buffers.
 */
final class PhotoBatch implements Supplier<NativePhoto> {
    private final Photo[] photos;
    /** Of the photos that could not be handed over. */
    private final RuntimeException[] failures;
    private int next;

    PhotoBatch(List<Photo> photos) {
        this.photos = photos.toArray(new Photo[0]);
        if (Arrays.asList(this.photos).contains(null)) {
            throw new IllegalArgumentException("null was given for a photo");
        }
        failures = new RuntimeException[this.photos.length];
    }

    /** Null after the last. */
    @Override
    public NativePhoto get() {
        while (next < photos.length) {
            int index = next++;
            try {
                return photos[index].toNative();
            } catch (FileException e) {
                failures[index] = e;
            }
        }
        return null;
    }

    /** Each result is made from its numbers and its label. */
    <T> List<Outcome<T>> outcomes(Object[] answers, BiFunction<double[], String, T> make) {
        Iterator<Object> left = Arrays.asList(answers).iterator();
        List<Outcome<T>> outcomes = new ArrayList<>(photos.length);
        for (RuntimeException failure : failures) {
            Object answer = failure != null ? failure : left.next();
            outcomes.add(answer instanceof RuntimeException
                ? new Outcome<T>((RuntimeException) answer) : outcome((Object[]) answer, make));
        }
        return outcomes;
    }

    static <T> Outcome<T> outcome(Object[] table, BiFunction<double[], String, T> make) {
        double[] numbers = (double[]) table[0];
        String[] labels = (String[]) table[1];
        List<T> results = new ArrayList<>(labels.length);
        for (int row = 0; row < labels.length; row++) {
            int length = (numbers.length - 2) / labels.length;
            int start = 2 + row * length;
            results.add(make.apply(Arrays.copyOfRange(numbers, start, start + length), labels[row]));
        }
        return new Outcome<>((int) numbers[0], (int) numbers[1], results);
    }
}
