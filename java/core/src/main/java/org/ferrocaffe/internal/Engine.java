package org.ferrocaffe.internal;

import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.util.Properties;
import java.util.logging.Level;
import java.util.logging.Logger;
import org.ferrocaffe.NativeLibraryException;

/**
 * The engine's free functions. Having the instance proves that the library is loaded.
 *
 * <p>Messages cross as wire bytes, and a device as a GPU's index or {@link #CPU}.
 */
public final class Engine {
    public static final int CPU = -1;

    public static final String NET = "NetParameter";
    public static final String SOLVER = "SolverParameter";

    public static final Logger LOG = Logger.getLogger("org.ferrocaffe");

    /** In the order of the Rust log crate's levels, which count from 1. */
    private static final Level[] LEVELS = {Level.SEVERE, Level.WARNING, Level.INFO, Level.FINE, Level.FINEST};

    /** The library refers to it weakly. */
    private static final ClassPathLibraries LIBRARIES = new ClassPathLibraries();

    private static volatile Engine instance;
    private static boolean loaded;
    private static boolean reclaiming;
    private static boolean logsToJava = true;

    private Engine() {}

    /** Loads the library on first use. No static initialiser does it, so every later call can name the cause too. */
    public static Engine get() {
        Engine engine = instance;
        return engine != null ? engine : start();
    }

    private static synchronized Engine start() {
        if (instance == null) {
            if (!loaded) {
                LibraryLoader.load();
                loaded = true;
            }
            Engine engine = new Engine();
            engine.checkVersion();
            if (!engine.adoptLibrary()) {
                throw new NativeLibraryException("the native library (" + LibraryLoader.origin()
                    + ") still belongs to another class loader; give each its own file, or use the JAR's");
            }
            if (!reclaiming) {
                engine.startReclaimer(Reclaimer.queueAndEnd());
                reclaiming = true;
            }
            engine.initialize(logsToJava ? finestLoggableLevel() : 0);
            if (Platform.IS_ANDROID) {
                // Android makes the app's cache folder its temporary one.
                engine.configure("cache_dir", System.getProperty("java.io.tmpdir") + "/ferrocaffe");
            }
            for (String name : engine.settingNames()) {
                String value = System.getProperty("ferrocaffe." + name);
                if (value != null) {
                    engine.configure(name, value);
                }
            }
            engine.offerLibraries(LIBRARIES);
            instance = engine;
        }
        return instance;
    }

    /** Before the first use, lets a command write Caffe's log lines itself. */
    static synchronized void leaveLogToCommands() {
        logsToJava = false;
    }

    private void checkVersion() {
        String expected = classesVersion();
        String actual;
        try {
            actual = version();
        } catch (UnsatisfiedLinkError e) {
            throw new NativeLibraryException("the loaded library is not Ferrocaffe's: it lacks " + e.getMessage());
        }
        if (!expected.equals(actual)) {
            throw new NativeLibraryException(
                "the classes are version " + expected + ", but the native library is version " + actual);
        }
    }

    public static String classesVersion() {
        Properties build = new Properties();
        try (InputStream stream = Engine.class.getResourceAsStream("build.properties")) {
            if (stream == null) {
                throw new IOException("it is not in the JAR");
            }
            build.load(stream);
        } catch (IOException e) {
            throw new NativeLibraryException("cannot read org/ferrocaffe/internal/build.properties: " + e.getMessage());
        }
        return build.getProperty("version");
    }

    /** At least INFO, so that a logger turned up after loading still gets the usual records. */
    private static int finestLoggableLevel() {
        return LOG.isLoggable(Level.FINEST) ? 5 : LOG.isLoggable(Level.FINE) ? 4 : 3;
    }

    /** Called by the library. */
    private static void log(int level, String source, String message) {
        LOG.logp(LEVELS[level - 1], source, null, message);
    }

    /** Called by the library. */
    private static long[] virtualThreadState() {
        return VirtualThreads.state();
    }

    private native String version();

    /** Whether the library is this class's, which it becomes if it was nobody's. */
    private native boolean adoptLibrary();

    private native void startReclaimer(Object[] queueAndEnd);

    private native void initialize(int logLevel);

    private native String[] settingNames();

    private native void configure(String name, String value);

    private native void offerLibraries(ClassPathLibraries libraries);

    // The calling thread's context.

    public native void setGpuMode(boolean gpu);

    public native void setDevice(int index);

    /** The device that the calling thread's mode selects. */
    public native int device();

    public native void setRandomSeed(long seed);

    /** Opens a device and names its hardware. */
    public native String describe(int device);

    /** The address of a direct buffer. */
    public native long addressOf(ByteBuffer buffer);

    // Messages, named as in the schema.

    /** A name whose bytes need not be UTF-8, in the engine's spelling. */
    public native String nameOf(byte[] bytes);

    public native byte[] bytesOf(String name);

    public native byte[] parseText(String type, byte[] text);

    public native byte[] formatText(String type, byte[] message);

    public native byte[] readText(String type, String path);

    public native byte[] readBinary(String type, String path);

    /** Reads and upgrades a solver, and completes its snapshot prefix from the file's name. */
    public native byte[] readSolver(String path);

    /** Replaces the file atomically. */
    public native void writeFile(String path, byte[] contents);

    public native byte[] upgradeNet(byte[] net);

    public native byte[] upgradeSolver(byte[] solver);

    /** Sets a net's phase and level and adds stages, as Caffe does for a net built from a file. */
    public native byte[] withState(byte[] net, int phase, int level, String[] stages);

    // Objects. Each returns a new entry of the handle table, for a Handle to own.

    native long newBlob(int[] shape);

    native long newEmptyBlob();

    native long newNet(byte[] definition, NativeOptions options, int rank, int ranks);

    native long newSolver(byte[] definition, NativeOptions options, int rank, int ranks);

    /** Removes an entry of the handle table, if it is still there. */
    native void release(long id);

    /** The bytes of host and device memory that the engine holds, or whose addresses it keeps for pointers. */
    native long liveBytes();
}
