package org.ferrocaffe.internal;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.BiFunction;

/** The library's classifier or detector. Each result is made from its numbers and its label. */
public final class NativeImageModel extends Handle {
    NativeImageModel(long id) {
        super(id, null);
    }

    /** The numbers are the class and the score. */
    public <T> List<T> classify(Resource photo, int count, BiFunction<double[], String, T> make) {
        return results(findClasses(photo, count), make);
    }

    /** The numbers are the class, the score, left, top, right and bottom. */
    public <T> List<T> detect(Resource photo, float threshold, BiFunction<double[], String, T> make) {
        return results(findObjects(photo, threshold), make);
    }

    private static <T> List<T> results(Object[] table, BiFunction<double[], String, T> make) {
        double[] numbers = (double[]) table[0];
        String[] labels = (String[]) table[1];
        List<T> results = new ArrayList<>(labels.length);
        for (int row = 0; row < labels.length; row++) {
            int length = numbers.length / labels.length;
            results.add(make.apply(Arrays.copyOfRange(numbers, row * length, (row + 1) * length), labels[row]));
        }
        return results;
    }

    private native Object[] findClasses(Resource photo, int count);

    private native Object[] findObjects(Resource photo, float threshold);
}
