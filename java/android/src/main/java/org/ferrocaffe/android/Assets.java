package org.ferrocaffe.android;

import android.content.res.AssetManager;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.List;
import java.util.Objects;
import org.ferrocaffe.FileException;
import org.ferrocaffe.Labels;
import org.ferrocaffe.Model;
import org.ferrocaffe.Options;
import org.ferrocaffe.Photo;
import org.ferrocaffe.Preprocessing;
import org.ferrocaffe.internal.ScratchFolders;

/**
 * Reads the files in an app's {@code assets} folder, compressed or not. Any number of threads may use it.
 *
 * <p>Each file passes through the app's cache folder and is deleted there at once, so that a model need not fit in the
 * app's small Java heap. An asset that is missing or unreadable throws a {@link FileException} that names it.
 */
public final class Assets {
    private final AssetManager manager;

    private Assets(AssetManager manager) {
        this.manager = manager;
    }

    /** Takes what {@code Context.getAssets()} returns. */
    public static Assets of(AssetManager manager) {
        return new Assets(Objects.requireNonNull(manager, "manager"));
    }

    /** Loads a model with the default options. */
    public Model model(String prototxt, String caffemodel) {
        return model(prototxt, caffemodel, Options.defaults());
    }

    /** Does what {@link Model#load(Path, Path, Options)} does. */
    public Model model(String prototxt, String caffemodel, Options options) {
        return use(prototxt, definition -> use(caffemodel, weights -> Model.load(definition, weights, options)));
    }

    /** Does what {@link Labels#read(Path)} does. */
    public List<String> labels(String name) {
        return use(name, Labels::read);
    }

    /** Does what {@link Preprocessing#withMeanFile(Path)} does. */
    public Preprocessing withMeanFile(Preprocessing preprocessing, String name) {
        return use(name, preprocessing::withMeanFile);
    }

    /** Reads an image file, which Ferrocaffe will decode as OpenCV does. */
    public Photo photo(String name) {
        return use(name, file -> Photo.of(Files.readAllBytes(file), name));
    }

    private interface Reader<T> {
        T read(Path file) throws IOException;
    }

    private <T> T use(String name, Reader<T> reader) {
        try (InputStream asset = manager.open(name)) {
            // Android makes the app's cache folder its temporary one.
            Path folder = ScratchFolders.create(Paths.get(System.getProperty("java.io.tmpdir")), "asset");
            try {
                // The name tells the format, and appears in messages.
                Path copy = folder.resolve(Paths.get(name).getFileName());
                Files.copy(asset, copy);
                return reader.read(copy);
            } finally {
                ScratchFolders.remove(folder);
            }
        } catch (IOException e) {
            FileException failure = new FileException("cannot read the asset " + name + ": " + e);
            failure.initCause(e);
            throw failure;
        }
    }
}
