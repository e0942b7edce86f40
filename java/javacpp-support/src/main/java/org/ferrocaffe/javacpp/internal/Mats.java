package org.ferrocaffe.javacpp.internal;

import java.lang.reflect.InvocationTargetException;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.ShapeException;

/**
 * Copies pixels from and to OpenCV's {@code Mat}. It calls by name, so it serves both layouts and every version, and
 * needs none of them to be present. A {@code Mat} crosses as an {@code Object}: the JVM would load OpenCV just to
 * verify a class that passes one as a {@code Pointer}.
 */
public final class Mats {
    private static final int CV_8U = 0;
    private static final int CHANNEL_SHIFT = 3;

    private Mats() {}

    /** A raw Datum for a {@code Mat}, or for each element of a {@code MatVector}. */
    public static Fields[] toDatums(Object images) {
        boolean isVector = isVector(images);
        Fields[] datums = new Fields[isVector ? Math.toIntExact((long) call(images, "size")) : 1];
        for (int i = 0; i < datums.length; i++) {
            datums[i] = Fields.create("Datum");
            store(isVector ? call(images, "get", long.class, (long) i) : images, datums[i]);
        }
        Pointers.keepAlive((Pointer) images);
        return datums;
    }

    public static boolean isVector(Object images) {
        return is(images, "MatVector");
    }

    /** Replaces a Datum's values and their shape. */
    public static void store(Object mat, Fields datum) {
        if (!is(mat, "Mat")) {
            throw new IllegalArgumentException("a " + mat.getClass().getSimpleName() + " is not OpenCV's Mat");
        }
        if ((boolean) call(mat, "empty") || (int) call(mat, "dims") != 2) {
            throw new ShapeException("the Mat is empty or has more than two axes, so it is no image");
        }
        if ((int) call(mat, "depth") != CV_8U) {
            throw new IllegalArgumentException("an image must have unsigned bytes (CV_8U), but the Mat's depth is "
                + call(mat, "depth"));
        }
        int channels = (int) call(mat, "channels");
        int height = (int) call(mat, "rows");
        int width = (int) call(mat, "cols");
        byte[] row = new byte[Math.multiplyExact(width, channels)];
        byte[] pixels = new byte[Math.multiplyExact(row.length, height)];
        for (int y = 0; y < height; y++) {
            ((BytePointer) call(mat, "ptr", int.class, y)).get(row);
            for (int i = 0; i < row.length; i++) {
                pixels[(i % channels * height + y) * width + i / channels] = row[i];
            }
        }
        // A row's pointer does not keep the Mat alive.
        Pointers.keepAlive((Pointer) mat);
        datum.set(datum.positionOf("channels"), channels);
        datum.set(datum.positionOf("height"), height);
        datum.set(datum.positionOf("width"), width);
        datum.set(datum.positionOf("data"), pixels);
        datum.set(datum.positionOf("encoded"), false);
        datum.clear(datum.positionOf("float_data"));
    }

    /** Makes a {@code Mat} of this class from a Datum of raw bytes. An empty Datum gives an empty one. */
    public static <M> M fromDatum(Class<M> type, Fields datum) {
        int channels = (int) datum.get(datum.positionOf("channels"), 1);
        int height = (int) datum.get(datum.positionOf("height"), 0);
        int width = (int) datum.get(datum.positionOf("width"), 0);
        byte[] pixels = (byte[]) datum.get(datum.positionOf("data"), null);
        M mat;
        try {
            mat = type.getConstructor(int.class, int.class, int.class)
                .newInstance(height, width, CV_8U + (channels - 1 << CHANNEL_SHIFT));
        } catch (ReflectiveOperationException e) {
            throw failure(e);
        }
        byte[] row = new byte[width * channels];
        for (int y = 0; y < height; y++) {
            for (int i = 0; i < row.length; i++) {
                row[i] = pixels[(i % channels * height + y) * width + i / channels];
            }
            ((BytePointer) call(mat, "ptr", int.class, y)).put(row);
        }
        return mat;
    }

    private static boolean is(Object given, String name) {
        Pointers.checkOpen((Pointer) given);
        for (Class<?> type = given.getClass(); type != null; type = type.getSuperclass()) {
            if (type.getName().endsWith(".opencv_core." + name) || type.getName().endsWith(".opencv_core$" + name)) {
                return true;
            }
        }
        return false;
    }

    private static Object call(Object target, String method) {
        try {
            return target.getClass().getMethod(method).invoke(target);
        } catch (ReflectiveOperationException e) {
            throw failure(e);
        }
    }

    private static Object call(Object target, String method, Class<?> parameter, Object argument) {
        try {
            return target.getClass().getMethod(method, parameter).invoke(target, argument);
        } catch (ReflectiveOperationException e) {
            throw failure(e);
        }
    }

    private static RuntimeException failure(ReflectiveOperationException e) {
        Throwable cause = e instanceof InvocationTargetException ? e.getCause() : e;
        return cause instanceof RuntimeException
            ? (RuntimeException) cause : new IllegalStateException("a call of OpenCV failed: " + cause, cause);
    }
}
