package org.ferrocaffe.internal;

import java.util.Arrays;

/** The doctor's child JVM. It has this one class on its class path, so it must use no other of ours. */
public final class Probe {
    private Probe() {}

    /** Takes the library's file, or an empty string for the library path, and then a command. */
    public static void main(String[] args) {
        if (args[0].isEmpty()) {
            System.loadLibrary(LibraryLoader.NAME);
        } else {
            System.load(args[0]);
        }
        System.exit(new Probe().run(Arrays.copyOfRange(args, 1, args.length)));
    }

    private native int run(String[] words);
}
