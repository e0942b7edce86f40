package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.ByteArrayOutputStream;
import java.io.File;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import javax.tools.JavaCompiler;
import javax.tools.ToolProvider;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.javacpp.caffe;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestInstance;
import org.junit.jupiter.api.io.TempDir;

/** Makes the random calls of java/tests/src/peer on the real preset 1.5.8, and expects the same results from us. */
@TestInstance(TestInstance.Lifecycle.PER_CLASS)
class JavaCppPeerTest {
    private static final Path SOURCES = Paths.get("java/tests/src/peer/java/org/ferrocaffe/peer");
    /** Of the largest magnitude in a line, or of 1. */
    private static final double TOLERANCE = 1e-4;

    /** Prints a loss, and then whether a scope has closed the net. */
    static final class WithoutNativeCode {
        public static void main(String[] args) throws Exception {
            Loader.load(caffe.class);
            Loader.load(org.bytedeco.javacpp.presets.caffe.class);
            AutoCloseable scope = args.length > 0 ? new PointerScope() : () -> {};
            caffe.FloatNet net = Line.floatNet();
            System.out.printf(Locale.ROOT, "%.3f ", net.Forward().get(0).cpu_data().get(0));
            scope.close();
            System.out.print(net.isNull());
        }
    }

    private Path folder;
    private Path modernClasses;
    private List<String> expected;

    @BeforeAll
    void runTheRealPreset(@TempDir Path temporary) throws Exception {
        folder = temporary;
        List<String> real = new Presets("1.5.8").real();
        modernClasses = compile("modern", real, false, ".*");
        expected = run(real, modernClasses, true);
        assertTrue(expected.size() > 4000, "the calls ended early");
    }

    @Test
    void theSameClassFilesGiveTheSameValuesOnTheNewestJavaCpp() throws Exception {
        assertAgrees(expected, run(new Presets("1.5.8").oursOnNewest(), modernClasses, true));
    }

    @Test
    void classesThatWereCompiledAgainstTheLegacyPresetRunAsTheyAre() throws Exception {
        Presets presets = new Presets("1.4.4");
        compile("1.4.4", presets.ours(), true, "SolverCallback.*");
        Path classes = compile("1.4.4", presets.real(), true, "(?!SolverCallback).*");
        assertAgrees(expected, run(presets.ours(), classes, true));
    }

    @Test
    void sourcesCompileAndRunOnTheOldestVersions() throws Exception {
        Path classes = compile("1.2", new Presets("1.2").ours(), true, ".*");
        for (String release : new String[] {"1.2", "1.3.3"}) {
            assertAgrees(expected, run(new Presets(release).ours(), classes, true));
        }
    }

    @Test
    void aProgramWithoutImagesNeedsNoOpenCv() throws Exception {
        List<String> actual = run(Presets.newest(), compile("plain", Presets.newest(), true, "(?!Image).*"), false);
        int images = IntStream.range(0, expected.size()).filter(i -> expected.get(i).startsWith("Mat ="))
            .findFirst().getAsInt();
        assertAgrees(expected.subList(0, images), actual);
    }

    @Test
    void oldVersionsNeedNoNativeCodeAndTheirScopesClose() throws Exception {
        for (String release : new String[] {"1.2", "1.3.3", "1.4.4"}) {
            boolean hasScopes = "1.4.4".equals(release);
            String classPath = String.join(File.pathSeparator, new Presets(release).oursAlone());
            ProcessBuilder command = Child.jvm("-Dorg.bytedeco.javacpp.cachedir=" + folder, "-cp", classPath,
                WithoutNativeCode.class.getName());
            command.command().addAll(hasScopes ? Arrays.asList("scope") : Arrays.asList());
            assertEquals("0.693 " + hasScopes, Child.succeed(command).out);
        }
    }

    /** Adds the files whose names match to a folder of classes. */
    private Path compile(String name, List<String> classPath, boolean legacy, String files) throws IOException {
        JavaCompiler compiler = ToolProvider.getSystemJavaCompiler();
        assumeTrue(compiler != null, "this Java has no compiler");
        Path classes = Files.createDirectories(folder.resolve(name));
        List<String> arguments =
            new ArrayList<>(Arrays.asList("-proc:none", "-d", classes.toString(), "-cp", join(classes, classPath)));
        for (File source : SOURCES.toFile().listFiles(file -> file.getName().matches(files))) {
            String text = new String(Files.readAllBytes(source.toPath()), StandardCharsets.UTF_8);
            arguments.add(Checks.write(classes.resolve(source.getName()), legacy ? inLegacyLayout(text) : text) + "");
        }
        ByteArrayOutputStream errors = new ByteArrayOutputStream();
        assertEquals(0, compiler.run(null, null, errors, arguments.toArray(new String[0])), errors::toString);
        return classes;
    }

    private static String join(Path classes, List<String> classPath) {
        return classes + File.pathSeparator + String.join(File.pathSeparator, classPath);
    }

    private static String inLegacyLayout(String source) {
        return source
            .replaceAll("org\\.bytedeco\\.(opencv|caffe\\.global|caffe(?=\\.presets))\\.", "org.bytedeco.javacpp.")
            .replace("org.bytedeco.caffe.", "org.bytedeco.javacpp.caffe.");
    }

    private List<String> run(List<String> classPath, Path classes, boolean withOpenCv) throws Exception {
        // The real preset's objects do not keep one another alive, and old JavaCPPs fail -Xcheck:jni.
        ProcessBuilder command = new ProcessBuilder(Paths.get(System.getProperty("java.home"), "bin", "java") + "",
            "-XX:TieredStopAtLevel=1", "-XX:ErrorFile=" + folder.resolve("crash.log"),
            "-Dorg.bytedeco.javacpp.nopointergc=true", "-Dorg.bytedeco.javacpp.cachedir=" + folder,
            "-cp", join(classes, classPath), "org.ferrocaffe.peer.Calls", folder.toString());
        if (withOpenCv) {
            command.command().add("opencv");
        }
        command.environment().put("GLOG_minloglevel", "2");
        return Arrays.asList(Child.succeed(command).out.split("\n"));
    }

    private static void assertAgrees(List<String> expected, List<String> actual) {
        for (int line = 0; line < Math.min(expected.size(), actual.size()); line++) {
            String[] wanted = expected.get(line).split(" ~ ");
            String[] found = actual.get(line).split(" ~ ");
            String where = "line " + (line + 1) + ": " + wanted[0];
            assertEquals(wanted[0], found[0], where);
            assertEquals(wanted.length, found.length, where);
            if (wanted.length > 1) {
                double[] values = numbers(wanted[1]);
                double scale = Arrays.stream(values).map(Math::abs).reduce(1, Math::max);
                assertArrayEquals(values, numbers(found[1]), TOLERANCE * scale, where);
            }
        }
        assertEquals(expected.size(), actual.size());
    }

    private static double[] numbers(String text) {
        return Stream.of(text.split(" ")).mapToDouble(Double::parseDouble).toArray();
    }
}
