package org.ferrocaffe.internal;

import java.io.DataInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.LinkedHashSet;
import java.util.Set;
import java.util.stream.Collectors;
import org.ferrocaffe.NativeLibraryException;

/**
 * Loads the native library: the file that the user names, else the JAR's copy, by way of a {@link PrivateFile}, else
 * the library path. On Android that path leads into the app.
 */
final class LibraryLoader {
    static final String NAME = "ferrocaffe_jni";
    private static final String OVERRIDE = "ferrocaffe.library";
    /** Shading rewrites every string that starts with the name of a package. */
    private static final String HOME = " org.ferrocaffe".trim();

    /** The folder from which the JAR's copy was loaded, if it was. */
    private static volatile Path unpackedIn;
    /** The file that the user named, if that was loaded. */
    private static volatile String namedFile = "";

    private LibraryLoader() {}

    static void load() {
        checkName(Engine.class, ".internal.Engine");
        checkName(NativeLibraryException.class, ".NativeLibraryException");
        String override = System.getProperty(OVERRIDE);
        if (override != null) {
            try {
                String file = Paths.get(override).toAbsolutePath().toString();
                System.load(file);
                namedFile = file;
                return;
            } catch (UnsatisfiedLinkError | InvalidPathException e) {
                throw new NativeLibraryException("cannot load -D" + OVERRIDE + "=" + override + ": " + e.getMessage());
            }
        }
        StringBuilder attempts = new StringBuilder();
        if (!Platform.IS_ANDROID && isInJar(Platform.NAME) && loadFromJar(attempts)) {
            return;
        }
        try {
            System.loadLibrary(NAME);
        } catch (UnsatisfiedLinkError e) {
            throw new NativeLibraryException("cannot load Ferrocaffe's native library for " + Platform.NAME + ":"
                + attempts + "\n  " + e.getMessage() + "\n" + advice());
        }
    }

    /** The library finds its methods and its exceptions by their names. */
    private static void checkName(Class<?> type, String rest) {
        if (!type.getName().equals(HOME + rest)) {
            throw new NativeLibraryException("Ferrocaffe's classes were relocated by shading or obfuscation: "
                + HOME + rest + " is now " + type.getName() + ", and the native library knows only the first name. "
                + "Exclude " + HOME + ".** from relocation.");
        }
    }

    private static String advice() {
        if (Platform.IS_ANDROID) {
            return "On Android it comes with the AAR ferrocaffe-android, for arm64-v8a from API 26 on. "
                + "The app must run as a 64-bit process.";
        }
        String orFile = " -D" + OVERRIDE + " to the library's file.";
        if (isInJar(Platform.NAME)) {
            return "Set -Dferrocaffe.cache_dir to a writable folder that allows execution, or" + orFile;
        }
        if (!Platform.SUPPORTED.contains(Platform.NAME)) {
            return "There is no library for " + Platform.NAME + ". The supported platforms are "
                + String.join(", ", Platform.SUPPORTED) + " and Android on arm64; Linux must have glibc, not musl. "
                + "If you built it yourself, set" + orFile;
        }
        String held = Platform.SUPPORTED.stream().filter(LibraryLoader::isInJar).collect(Collectors.joining(", "));
        return "This JAR has " + (held.isEmpty() ? "no library at all" : "the library only for " + held)
            + ". Use ferrocaffe-core with the classifier " + Platform.NAME + ", or the JAR for all platforms, which "
            + "`./run dist all` builds. Or set" + orFile;
    }

    static boolean isFromJar() {
        return unpackedIn != null;
    }

    static String namedFile() {
        return namedFile;
    }

    static String origin() {
        return isFromJar() ? "from the JAR, by way of " + unpackedIn
            : namedFile.isEmpty() ? "from java.library.path" : namedFile;
    }

    /** A folder that has room for a library, as far as is known. */
    static Path workingFolder() {
        return isFromJar() ? unpackedIn : Paths.get(System.getProperty("java.io.tmpdir"));
    }

    private static String suffix(String platform) {
        return platform.startsWith("windows") ? ".dll" : platform.startsWith("macos") ? ".dylib" : ".so";
    }

    private static String resource(String platform) {
        String prefix = platform.startsWith("windows") ? "" : "lib";
        return "/" + HOME.replace('.', '/') + "/native/" + platform + "/" + prefix + NAME + suffix(platform);
    }

    private static boolean isInJar(String platform) {
        return LibraryLoader.class.getResource(resource(platform)) != null;
    }

    private static boolean loadFromJar(StringBuilder attempts) {
        for (String folder : folders()) {
            try (PrivateFile copy = unpack(Paths.get(folder).toAbsolutePath())) {
                System.load(copy.path.toString());
                unpackedIn = copy.path.getParent();
                return true;
            } catch (IOException | UnsatisfiedLinkError | InvalidPathException | SecurityException e) {
                attempts.append("\n  ").append(folder).append(": ").append(e);
            }
        }
        return false;
    }

    private static Set<String> folders() {
        Set<String> folders = new LinkedHashSet<>();
        folders.add(System.getProperty("ferrocaffe.cache_dir", System.getenv("FERROCAFFE_CACHE_DIR")));
        folders.add(System.getProperty("java.io.tmpdir"));
        folders.addAll(Platform.spareFolders());
        folders.add(System.getProperty("user.dir"));
        folders.removeIf(folder -> folder == null || folder.isEmpty());
        return folders;
    }

    /** Copies the JAR's library into a folder. */
    static PrivateFile unpack(Path folder) throws IOException {
        String resource = resource(Platform.NAME);
        PrivateFile copy = new PrivateFile(folder, suffix(Platform.NAME));
        try (InputStream in = open(resource); OutputStream out = copy.write();
            DataInputStream expected = new DataInputStream(open(resource + ".crc32"))) {
            // Loading a truncated library would kill the process, and reading a JAR checks no sum.
            if (Streams.copy(in, out) != expected.readLong()) {
                throw new IOException("the JAR's library is damaged: its checksum is wrong");
            }
        } catch (IOException | RuntimeException e) {
            copy.close();
            throw e;
        }
        return copy;
    }

    static InputStream open(String resource) throws IOException {
        InputStream stream = LibraryLoader.class.getResourceAsStream(resource);
        if (stream == null) {
            throw new IOException(resource + " is not in the JAR");
        }
        return stream;
    }
}
