package org.ferrocaffe.internal;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Locale;

/** What depends on the operating system and the processor. */
final class Platform {
    /** The folders of the JAR, and its classifiers. */
    static final List<String> SUPPORTED = Collections.unmodifiableList(
        Arrays.asList("linux-x86_64", "linux-aarch64", "windows-x86_64", "macos-aarch64", "macos-x86_64"));

    private static final String SYSTEM = system();

    /** Such as {@code linux-x86_64}. It need not be a supported one. */
    static final String NAME = SYSTEM + "-" + processor();
    static final boolean IS_WINDOWS = "windows".equals(SYSTEM);
    static final boolean IS_ANDROID = "android".equals(SYSTEM);

    private Platform() {}

    private static String system() {
        String name = System.getProperty("os.name").toLowerCase(Locale.ROOT);
        // Android calls its system Linux, and ART keeps its forerunner's name.
        if ("Dalvik".equals(System.getProperty("java.vm.name"))) {
            return "android";
        } else if (name.startsWith("windows")) {
            return "windows";
        } else if (name.startsWith("mac") || name.startsWith("darwin")) {
            return "macos";
        }
        return "linux".equals(name) && runsOnMusl() ? "linux-musl" : name.replace(' ', '_');
    }

    /** Asks what this process has mapped, since musl may be installed beside glibc. */
    private static boolean runsOnMusl() {
        try {
            String maps = new String(Files.readAllBytes(Paths.get("/proc/self/maps")), StandardCharsets.ISO_8859_1);
            return maps.contains("/ld-musl-") || maps.contains("-musl/libc.so");
        } catch (IOException | SecurityException e) {
            return false;
        }
    }

    private static String processor() {
        String name = System.getProperty("os.arch").toLowerCase(Locale.ROOT);
        return "amd64".equals(name) ? "x86_64" : "arm64".equals(name) ? "aarch64" : name;
    }

    /** Where a library may be unpacked if the temporary folder will not do: the user's cache, then shared folders. */
    static List<String> spareFolders() {
        String home = System.getProperty("user.home");
        if (IS_WINDOWS) {
            String local = System.getenv().getOrDefault("LOCALAPPDATA", home + "\\AppData\\Local");
            // Java loads no library from a path beyond the system's code page, as the user's name may be.
            return Arrays.asList(local + "\\ferrocaffe", System.getenv("ProgramData"));
        }
        return "macos".equals(SYSTEM)
            ? Arrays.asList(home + "/Library/Caches/ferrocaffe", "/var/tmp")
            : Arrays.asList(home + "/.cache/ferrocaffe", "/var/tmp", "/dev/shm");
    }

    /** This JVM's program. */
    static String java() {
        return Paths.get(System.getProperty("java.home"), "bin", IS_WINDOWS ? "java.exe" : "java").toString();
    }
}
