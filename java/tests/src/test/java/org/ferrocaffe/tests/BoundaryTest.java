package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CountDownLatch;
import java.util.function.Consumer;
import java.util.logging.Handler;
import java.util.logging.Level;
import java.util.logging.LogRecord;
import java.util.logging.Logger;
import org.ferrocaffe.NativeLibraryException;
import org.ferrocaffe.Options;
import org.ferrocaffe.Solver;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Loading, logging, stacks and exit. */
class BoundaryTest {
    private static final Logger LOGGER = Logger.getLogger("org.ferrocaffe");

    @TempDir
    Path folder;

    /** Loads the library and uses it. */
    public static final class UseLibrary implements Callable<String> {
        public static void main(String[] args) {
            for (int attempt = 0; attempt < 2; attempt++) {
                try {
                    System.out.println(new UseLibrary().call());
                } catch (NativeLibraryException e) {
                    System.out.println(e.getMessage());
                }
            }
        }

        @Override
        public String call() {
            return "loss " + Line.net(Options.defaults()).forward();
        }
    }

    /** Trains with logging on a small stack, and exits in the middle of a call. */
    static final class ExitDuringCall {
        public static void main(String[] args) throws InterruptedException {
            CountDownLatch logged = new CountDownLatch(5);
            listen(record -> logged.countDown());
            Options options = Options.defaults().withDevice(OnBestDevice.choose());
            Runnable train = () -> Solver.parse(Line.SOLVER + "display: 1000", options).step(2_000_000_000);
            new Thread(null, train, "training", 256 << 10).start();
            // Collections walk the stack of the thread that logs.
            for (int i = 0; i < 10 || logged.getCount() > 0 && i < 3000; i++) {
                System.gc();
                Thread.sleep(10);
            }
            System.exit(logged.getCount() == 0 ? 42 : 1);
        }
    }

    private static Handler listen(Consumer<LogRecord> listener) {
        Handler handler = new Handler() {
            @Override
            public void publish(LogRecord record) {
                listener.accept(record);
            }

            @Override
            public void flush() {}

            @Override
            public void close() {}
        };
        LOGGER.addHandler(handler);
        return handler;
    }

    @Test
    void recordsReachJavaLoggingAndABrokenHandlerFailsNothing() {
        List<LogRecord> records = new CopyOnWriteArrayList<>();
        Handler handler = listen(record -> {
            records.add(record);
            throw new IllegalStateException("a broken handler");
        });
        try (Solver solver = Solver.parse(Line.SOLVER + "display: 1", Options.defaults())) {
            assertEquals(Line.LOSS, solver.step(2), 1e-6);
        } finally {
            LOGGER.removeHandler(handler);
        }
        assertTrue(records.stream().anyMatch(
            record -> record.getLevel() == Level.INFO && record.getMessage().matches("Iteration 1\\b.*loss = 0.69.*")));
    }

    @Test
    void aSmallStackIsEnough() throws Exception {
        assertEquals(Math.log(Cifar.CLASSES), Checks.onNewThread(256 << 10, () -> new Cifar().forwardBackward()), 1e-5);
    }

    @Test
    void exitDuringACallIsClean() throws Exception {
        Child child = Child.run(Child.jvm(ExitDuringCall.class.getName()));
        assertEquals(42, child.status, child.out + child.err);
    }

    @Test
    void aSecondClassLoaderGetsItsOwnLibrary() throws Exception {
        String expected = new UseLibrary().call();
        List<URL> classPath = new ArrayList<>();
        for (String entry : System.getProperty("java.class.path").split(File.pathSeparator)) {
            classPath.add(new File(entry).toURI().toURL());
        }
        ClassLoader parent = ClassLoader.getSystemClassLoader().getParent();
        try (URLClassLoader loader = new URLClassLoader(classPath.toArray(new URL[0]), parent)) {
            Object second = loader.loadClass(UseLibrary.class.getName()).getConstructor().newInstance();
            assertNotEquals(UseLibrary.class, second.getClass());
            assertEquals(expected, ((Callable<?>) second).call());
        }
    }

    @Test
    void anUnusableFolderIsPassedOverAndNothingIsLeftBehind() throws Exception {
        Path notAFolder = Checks.write(folder.resolve("file"), "");
        Path temporary = Files.createDirectory(folder.resolve("tmp"));
        Path abandoned = Checks.write(temporary.resolve("libferrocaffe_jni-1.so"), "half a library");
        Files.setLastModifiedTime(abandoned, FileTime.fromMillis(0));
        Child child = Child.succeed(Child.jvm(
            "-Dferrocaffe.cache_dir=" + notAFolder, "-Djava.io.tmpdir=" + temporary, UseLibrary.class.getName()));
        assertTrue(child.out.startsWith("loss 0.693"), child.out);
        assertArrayEquals(new String[0], temporary.toFile().list());
    }

    @Test
    void aFailureToLoadIsExplainedOnEveryCall() throws Exception {
        String[] lines = Child.succeed(Child.jvm("-Dferrocaffe.library=/no/such.so", UseLibrary.class.getName()))
            .out.split("\n");
        assertTrue(lines[0].contains("/no/such.so"), lines[0]);
        assertEquals(lines[0], lines[1]);

        String out = Child.succeed(Child.jvm("-Dos.arch=sparc", UseLibrary.class.getName())).out;
        assertTrue(out.contains("no library for linux-sparc") && out.contains("-Dferrocaffe.library"), out);
    }

    @Test
    void classesAndLibraryOfDifferentVersionsAreRefused() throws Exception {
        Path resources = Files.createDirectories(folder.resolve("org/ferrocaffe/internal"));
        Checks.write(resources.resolve("build.properties"), "version=0.0.0");
        String classPath = folder + File.pathSeparator + System.getProperty("java.class.path");
        String out = Child.succeed(Child.jvm("-cp", classPath, UseLibrary.class.getName())).out;
        assertTrue(out.startsWith("the classes are version 0.0.0, but the native library is version "), out);
    }
}
