package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.io.IOException;
import java.lang.ref.Reference;
import java.lang.ref.WeakReference;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.ferrocaffe.Ferrocaffe;
import org.ferrocaffe.Layer;
import org.ferrocaffe.Model;
import org.ferrocaffe.Net;
import org.ferrocaffe.Options;
import org.ferrocaffe.Phase;
import org.ferrocaffe.Server;
import org.ferrocaffe.ServerOptions;
import org.ferrocaffe.Solver;
import org.ferrocaffe.Tensor;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Deploys the classes again and again, as a web container does, on a thread that outlives every deployment. */
class RedeployTest {
    private static final int DEPLOYMENTS = 5;

    @TempDir
    Path folder;

    /** Uses all that could tie a class loader to the library, and closes nothing. */
    public static final class Application implements Runnable {
        private static final List<Object> KEPT = new ArrayList<>();

        @Override
        public void run() {
            Options options = Options.defaults().withDevice(OnBestDevice.choose());
            Ferrocaffe.setRandomSeed(1);
            Layer.register("Fussy", setup -> blobs -> {
                if (blobs.bottom(0).read()[0] > 0) {
                    throw new UnsupportedOperationException();
                }
            });
            Net net = Net.parse("input: 'x' input_shape { dim: 4 dim: 1000000 } "
                + "layer { name: 'y' type: 'TanH' bottom: 'x' top: 'y' } "
                + "layer { name: 'z' type: 'Fussy' bottom: 'y' top: 'z' }", Phase.TEST, options);
            net.forward();
            float[] input = net.blob("x").read();
            input[0] = 1;
            net.blob("x").write(input);
            assertThrows(UnsupportedOperationException.class, net::forward);
            Solver solver = Solver.parse(Line.SOLVER, options);
            solver.step(2);
            FloatNet prefetching = OnBestDevice.netOf("layer { name: 'data' type: 'ImageData' top: 'x' top: 'label' "
                + "image_data_param { source: '" + System.getProperty("list") + "' batch_size: 2 } }");
            KEPT.add(prefetching.Forward().get(0).cpu_data().asBuffer());
            assertEquals(1, Caffe.solver_count());
            Server server = Model.load(Tiny.PROTOTXT, Tiny.WEIGHTS, options).newServer(ServerOptions.defaults());
            assertEquals(5, server.predict(Tensor.of(new float[3 * 8 * 8], 1, 3, 8, 8)).size());
            KEPT.add(new Object[] {net, solver, prefetching, server});
        }
    }

    /** JavaCPP, which has a thread of its own, is among the container's libraries or among the application's. */
    static final class Container {
        public static void main(String[] args) throws Exception {
            boolean sharesJavaCpp = Boolean.parseBoolean(args[0]);
            String containers = "junit.*|opentest.*" + (sharesJavaCpp ? "|javacpp-\\d.*" : "");
            List<URL> shared = new ArrayList<>();
            List<URL> own = new ArrayList<>();
            for (String entry : System.getProperty("java.class.path").split(File.pathSeparator)) {
                File file = new File(entry);
                (file.getName().matches(containers) ? shared : own).add(file.toURI().toURL());
            }
            ClassLoader parent =
                new URLClassLoader(shared.toArray(new URL[0]), ClassLoader.getSystemClassLoader().getParent());
            if (sharesJavaCpp) {
                Class.forName("org.bytedeco.javacpp.Pointer", true, parent);
            }
            ExecutorService worker = Executors.newSingleThreadExecutor();
            try {
                long first = 0;
                for (int deployment = 0; deployment < DEPLOYMENTS; deployment++) {
                    awaitUnloading(deploy(own.toArray(new URL[0]), parent, worker));
                    first = deployment == 1 ? Checks.mebibytes("VmRSS") : first;
                }
                System.out.println(Checks.mebibytes("VmRSS") - first);
            } finally {
                // The thread ends now, and must run nothing of the libraries that are gone.
                worker.shutdown();
                assertTrue(worker.awaitTermination(1, TimeUnit.MINUTES));
                Thread.sleep(100);
            }
        }

        private static Reference<ClassLoader> deploy(URL[] classPath, ClassLoader parent, ExecutorService worker)
                throws Exception {
            try (URLClassLoader loader = new URLClassLoader(classPath, parent)) {
                Class<?> application = loader.loadClass(Application.class.getName());
                worker.submit((Runnable) application.getConstructor().newInstance()).get();
                assertTrue(remains().containsAll(Arrays.asList("the library", "ferrocaffe-pref", "ferrocaffe-serv")));
                return new WeakReference<>(loader);
            }
        }

        private static void awaitUnloading(Reference<ClassLoader> loader) throws Exception {
            long deadline = System.nanoTime() + TimeUnit.SECONDS.toNanos(30);
            while (loader.get() != null || !remains().isEmpty()) {
                assertTrue(System.nanoTime() < deadline, "these remain: " + loader.get() + ", " + remains());
                System.gc();
                Thread.sleep(100);
            }
        }

        /** The library's threads, and its mapping. */
        private static List<String> remains() throws IOException {
            List<String> remains = new ArrayList<>();
            for (File task : new File("/proc/self/task").listFiles()) {
                try {
                    remains.addAll(Files.readAllLines(task.toPath().resolve("comm")));
                } catch (IOException e) {
                    // It is ending just now.
                    remains.add("ferrocaffe?");
                }
            }
            remains.removeIf(thread -> !thread.startsWith("ferrocaffe"));
            if (Files.readAllLines(Paths.get("/proc/self/maps")).toString().contains("libferrocaffe_jni")) {
                remains.add("the library");
            }
            return remains;
        }
    }

    @ParameterizedTest
    @ValueSource(booleans = {true, false})
    void aRedeployKeepsNoClassesThreadsOrMemory(boolean sharesJavaCpp) throws Exception {
        Path list = Checks.write(folder.resolve("list.txt"), Tiny.PHOTO + " 0\n");
        Path cache = Files.createDirectory(folder.resolve("cache"));
        ProcessBuilder command = Child.jvm("-Xint", "-XX:+UseSerialGC", "-Xms96m", "-Xmx96m", "-XX:+AlwaysPreTouch",
            "-Dferrocaffe.threads=2", "-Dferrocaffe.cache_dir=" + cache, "-Dlist=" + list, Container.class.getName(),
            String.valueOf(sharesJavaCpp));
        // A fixed threshold keeps glibc from holding on to what was freed.
        command.environment().put("MALLOC_MMAP_THRESHOLD_", "131072");
        // -Xcheck:jni may first remark on the signal handlers that NVRTC holds while it compiles.
        String[] lines = Child.succeed(command).out.split("\n");
        long growth = Long.parseLong(lines[lines.length - 1]);
        assertTrue(growth <= 2, growth + " MiB more after " + (DEPLOYMENTS - 2) + " more deployments");
        assertArrayEquals(new String[0], cache.toFile().list((parent, name) -> name.endsWith(".so")));
    }
}
