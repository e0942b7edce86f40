package org.ferrocaffe.internal;

import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.JarURLConnection;
import java.net.URISyntaxException;
import java.net.URL;
import java.net.URLConnection;
import java.nio.file.FileSystemException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.nio.file.StandardCopyOption;
import java.nio.file.attribute.PosixFilePermissions;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.concurrent.TimeUnit;
import java.util.jar.JarEntry;
import java.util.jar.JarFile;
import java.util.logging.Level;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

/**
 * NVIDIA's libraries in the {@code org.bytedeco} redistributions on the class path. Each JAR's are unpacked into a
 * folder of their own, which keeps cuDNN's family together, and are checked against the JAR's sums at every start.
 */
final class ClassPathLibraries {
    private static final String PACKAGE = "org/bytedeco/cuda/" + Platform.NAME.replace("aarch64", "arm64") + "/";
    /** A JAR is found by one of these. */
    private static final String[] LANDMARKS = Platform.IS_WINDOWS ? new String[] {
        "cudnn64_9.dll", "cublasLt64_13.dll", "cublasLt64_12.dll", "nvrtc64_130_0.dll", "nvrtc64_120_0.dll",
    } : new String[] {
        "libcudnn.so.9", "libcublasLt.so.13", "libcublasLt.so.12", "libnvrtc.so.13", "libnvrtc.so.12", "libnccl.so.2",
    };
    private static final Pattern NEEDED = Pattern.compile(Pattern.quote(PACKAGE)
        + "(lib)?(cudnn(?!_adv)\\w*|cublasLt|nvrtc|nvrtc-builtins|nccl)(\\.so[.\\d]+|64_[\\d_]+\\.dll)");

    /** Room for two whole sets of JARs. */
    private static final int MAX_FOLDERS = 8;
    private static final String DRAFT = ".tmp";
    private static final long ABANDONED_MILLIS = TimeUnit.MINUTES.toMillis(10);

    /** Called by the library when it first looks for CUDA. The cache's folder is empty if there is none. */
    private String[] unpack(String cache) {
        Set<String> folders = new LinkedHashSet<>();
        Set<String> seen = new LinkedHashSet<>();
        for (URL landmark : landmarks()) {
            String address = landmark.toString();
            try {
                if (seen.add(address.substring(0, address.lastIndexOf('/')))) {
                    folders.add(folderOf(landmark, cache).toString());
                }
            } catch (IOException | URISyntaxException | RuntimeException e) {
                Engine.LOG.warning("cannot unpack the CUDA libraries beside " + landmark + ": " + e);
            }
        }
        return folders.toArray(new String[0]);
    }

    private static List<URL> landmarks() {
        List<URL> found = new ArrayList<>();
        ClassLoader own = ClassPathLibraries.class.getClassLoader();
        for (ClassLoader loader : new ClassLoader[] {own, Thread.currentThread().getContextClassLoader()}) {
            for (int i = 0; loader != null && i < LANDMARKS.length; i++) {
                try {
                    found.addAll(Collections.list(loader.getResources(PACKAGE + LANDMARKS[i])));
                } catch (IOException e) {
                    Engine.LOG.log(Level.FINE, "cannot search " + loader, e);
                }
            }
        }
        return found;
    }

    private static Path folderOf(URL landmark, String cache) throws IOException, URISyntaxException {
        if ("file".equals(landmark.getProtocol())) {
            return Paths.get(landmark.toURI()).getParent();
        }
        URLConnection connection = landmark.openConnection();
        if (!(connection instanceof JarURLConnection)) {
            throw new IOException("it is neither in a JAR nor in a folder");
        }
        // The file is shared with the class loader, and is not ours to close.
        JarFile jar = ((JarURLConnection) connection).getJarFile();
        List<JarEntry> entries =
            jar.stream().filter(entry -> NEEDED.matcher(entry.getName()).matches()).collect(Collectors.toList());
        if (!cache.isEmpty()) {
            try {
                return unpackIntoCache(jar, entries, Paths.get(cache, "libraries").toAbsolutePath());
            } catch (IOException e) {
                Engine.LOG.warning("cannot keep CUDA's libraries in " + cache + ", so every start unpacks them: " + e);
            }
        }
        Path folder = ScratchFolders.createUntilExit(Paths.get(System.getProperty("java.io.tmpdir")), "cuda");
        for (JarEntry entry : entries) {
            target(folder, entry).toFile().deleteOnExit();
            provide(jar, entry, folder);
        }
        return folder;
    }

    private static Path unpackIntoCache(JarFile jar, List<JarEntry> entries, Path root) throws IOException {
        long identity = 0;
        for (JarEntry entry : entries) {
            identity = identity * 0x9E3779B97F4A7C15L + (entry.getSize() << Integer.SIZE | entry.getCrc());
        }
        Path folder = root.resolve(String.format("%016x", identity));
        Files.createDirectories(folder);
        if (folder.toFile().setLastModified(System.currentTimeMillis())) {
            trim(root.toFile());
        }
        for (JarEntry entry : entries) {
            provide(jar, entry, folder);
        }
        return folder;
    }

    private static Path target(Path folder, JarEntry entry) {
        return folder.resolve(entry.getName().substring(PACKAGE.length()));
    }

    /** Other processes may do the same at once: each writes its own draft, and a file appears only whole. */
    private static void provide(JarFile jar, JarEntry entry, Path folder) throws IOException {
        Path library = target(folder, entry);
        if (isIntact(library, entry)) {
            return;
        }
        Engine.LOG.info("Unpacking " + library);
        // The umask decides, as for any new program; a temporary file's default is private.
        Path draft = Platform.IS_WINDOWS ? Files.createTempFile(folder, null, DRAFT) : Files.createTempFile(
            folder, null, DRAFT, PosixFilePermissions.asFileAttribute(PosixFilePermissions.fromString("rwxrwxrwx")));
        try {
            if (!draft.toFile().setExecutable(true) || !Files.isExecutable(draft)) {
                throw new IOException(folder + " does not allow execution");
            }
            try (InputStream in = jar.getInputStream(entry); OutputStream out = Files.newOutputStream(draft)) {
                if (Streams.copy(in, out) != entry.getCrc()) {
                    throw new IOException(entry + " is damaged in " + jar.getName());
                }
            }
            Files.move(draft, library, StandardCopyOption.ATOMIC_MOVE);
        } catch (FileSystemException e) {
            // Windows replaces no library that a quicker process has loaded.
            if (!isIntact(library, entry)) {
                throw e;
            }
        } finally {
            Files.deleteIfExists(draft);
        }
    }

    private static boolean isIntact(Path library, JarEntry entry) throws IOException {
        if (!Files.isRegularFile(library) || !Files.isExecutable(library) || Files.size(library) != entry.getSize()) {
            return false;
        }
        try (InputStream in = Files.newInputStream(library)) {
            return Streams.checksum(in) == entry.getCrc();
        }
    }

    /** Removes the folders that were used least recently, and the drafts of killed processes. */
    private static void trim(File root) {
        Map<String, File> byAge = new TreeMap<>(Collections.reverseOrder());
        for (File folder : list(root)) {
            if (folder.getName().matches("[0-9a-f]{16}")) {
                byAge.put(String.format("%019d %s", folder.lastModified(), folder.getName()), folder);
            }
        }
        long cutoff = System.currentTimeMillis() - ABANDONED_MILLIS;
        int rank = 0;
        for (File folder : byAge.values()) {
            boolean surplus = ++rank > MAX_FOLDERS;
            list(folder).stream()
                .filter(file -> surplus || file.getName().endsWith(DRAFT) && file.lastModified() < cutoff)
                .forEach(File::delete);
            if (surplus && !folder.delete()) {
                Engine.LOG.fine("cannot remove " + folder);
            }
        }
    }

    private static List<File> list(File folder) {
        File[] files = folder.listFiles();
        return files == null ? Collections.emptyList() : Arrays.asList(files);
    }
}
