package org.ferrocaffe.internal;

import org.ferrocaffe.NativeLibraryException;

/** The one report of the doctor's that the native library cannot write: that it was not loaded. */
public final class LoadFailure {
    private static final String REMEDY = "use the JAR of one release for this platform, not relocated, and set "
        + "-Dferrocaffe.cache_dir to a writable folder that allows execution";

    private final String message;

    public LoadFailure(NativeLibraryException cause) {
        message = cause.getMessage();
    }

    public String problem() {
        return "JNI: " + message + "\nRemedy: " + REMEDY;
    }

    public String toJson() {
        return "{\"format\": 1, \"version\": " + quote(Engine.classesVersion()) + ", \"healthy\": false, "
            + "\"findings\": [{\"status\": \"problem\", \"subject\": \"JNI\", \"message\": " + quote(message)
            + ", \"remedy\": " + quote(REMEDY) + ", \"facts\": {}}]}";
    }

    private static String quote(String text) {
        StringBuilder quoted = new StringBuilder("\"");
        for (char letter : text.toCharArray()) {
            boolean plain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
            quoted.append(plain ? String.valueOf(letter) : String.format("\\u%04x", (int) letter));
        }
        return quoted.append('"').toString();
    }

    @Override
    public String toString() {
        return "problem  " + problem() + "\nFerrocaffe " + Engine.classesVersion() + ": 1 problem";
    }
}
