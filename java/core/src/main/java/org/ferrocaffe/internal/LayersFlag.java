package org.ferrocaffe.internal;

import java.io.File;
import java.lang.reflect.Constructor;
import java.lang.reflect.InvocationTargetException;
import java.net.MalformedURLException;
import java.net.URL;
import java.net.URLClassLoader;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.ferrocaffe.Layer;
import org.ferrocaffe.LayerBlobs;
import org.ferrocaffe.LayerSetup;

/** {@code -layers my.jar,Gain=com.example.Gain}: where the commands find layers in Java, and under which types. */
final class LayersFlag {
    /** It follows the commands' own help, which is the same without a JVM. */
    static final String HELP = "%nWith java -jar, any command also takes -layers JAR,TYPE=CLASS for layers in Java.%n";

    private static final Pattern FLAG = Pattern.compile("--?layers(?:=(.*))?");
    private static final Pattern TYPE = Pattern.compile("([^=]+)=([\\p{javaJavaIdentifierPart}.]+)");

    private LayersFlag() {}

    /** Registers the layers, and returns the other words. */
    static String[] apply(String[] args) {
        List<String> rest = new ArrayList<>();
        List<String> items = new ArrayList<>();
        for (Iterator<String> words = Arrays.asList(args).iterator(); words.hasNext();) {
            String word = words.next();
            Matcher flag = FLAG.matcher(word);
            if (!flag.matches() || rest.contains("--")) {
                rest.add(word);
            } else if (flag.group(1) != null || words.hasNext()) {
                items.addAll(Arrays.asList((flag.group(1) != null ? flag.group(1) : words.next()).split(",")));
            } else {
                throw new IllegalArgumentException("-layers needs a value");
            }
        }
        if (!items.isEmpty()) {
            register(items);
        }
        return rest.toArray(new String[0]);
    }

    private static void register(List<String> items) {
        List<URL> places = new ArrayList<>();
        List<Matcher> types = new ArrayList<>();
        for (String item : items) {
            Matcher type = TYPE.matcher(item.trim());
            if (type.matches() && !new File(item).exists()) {
                types.add(type);
            } else {
                places.add(place(new File(item)));
            }
        }
        if (types.isEmpty()) {
            throw new IllegalArgumentException("-layers names no layer; add TYPE=CLASS");
        }
        // It stays open, since layers load classes until the command ends.
        ClassLoader loader = new URLClassLoader(places.toArray(new URL[0]), LayersFlag.class.getClassLoader());
        for (Matcher type : types) {
            Constructor<? extends Layer> constructor = constructor(type.group(2), loader);
            Layer.register(type.group(1), setup -> new Reporting(constructor, setup));
        }
    }

    private static URL place(File file) {
        if (!file.exists()) {
            throw new IllegalArgumentException("-layers: \"" + file + "\" is no JAR, no folder and not TYPE=CLASS");
        }
        try {
            return file.toURI().toURL();
        } catch (MalformedURLException e) {
            throw new IllegalArgumentException("-layers: " + file + ": " + e.getMessage(), e);
        }
    }

    private static Constructor<? extends Layer> constructor(String name, ClassLoader loader) {
        try {
            Class<? extends Layer> layer = Class.forName(name, false, loader).asSubclass(Layer.class);
            try {
                return layer.getConstructor(LayerSetup.class);
            } catch (NoSuchMethodException e) {
                return layer.getConstructor();
            }
        } catch (ClassNotFoundException | LinkageError e) {
            throw new IllegalArgumentException("-layers: " + name + " cannot be loaded; list its JARs too: " + e, e);
        } catch (ClassCastException | NoSuchMethodException e) {
            throw new IllegalArgumentException("-layers: " + name + " must implement org.ferrocaffe.Layer, with a "
                + "public constructor that takes a LayerSetup or nothing", e);
        }
    }

    /** Prints what a layer throws, since a command reports only that it threw. */
    private static final class Reporting implements Layer {
        private Layer layer;

        Reporting(Constructor<? extends Layer> constructor, LayerSetup setup) {
            report(() -> {
                try {
                    layer = constructor.getParameterCount() == 0 ? constructor.newInstance()
                        : constructor.newInstance(setup);
                } catch (ReflectiveOperationException e) {
                    throw new IllegalStateException(constructor.getName() + " cannot be constructed",
                        e instanceof InvocationTargetException ? e.getCause() : e);
                }
            });
        }

        private static void report(Runnable call) {
            try {
                call.run();
            } catch (RuntimeException | Error e) {
                e.printStackTrace();
                throw e;
            }
        }

        @Override
        public void reshape(LayerBlobs blobs) {
            report(() -> layer.reshape(blobs));
        }

        @Override
        public void forward(LayerBlobs blobs) {
            report(() -> layer.forward(blobs));
        }

        @Override
        public void backward(LayerBlobs blobs) {
            report(() -> layer.backward(blobs));
        }
    }
}
