package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.File;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import javax.tools.JavaCompiler;
import javax.tools.ToolProvider;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Runs the code of docs/javacpp.md, and the Scala program that trains as Spark programs do. */
class JavaCppGuideTest {
    private static List<String> matches(String pattern, String text) {
        List<String> found = new ArrayList<>();
        for (Matcher match = Pattern.compile(pattern).matcher(text); match.find(); ) {
            found.add(match.group(1));
        }
        return found;
    }

    @ParameterizedTest
    @ValueSource(strings = {
        "import org.bytedeco.javacpp.caffe.*; import static org.bytedeco.javacpp.caffe.*;",
        "import org.bytedeco.caffe.*; import static org.bytedeco.caffe.global.caffe.*;",
    })
    void theExamplesPrintWhatTheySayWithoutJavaCppsNativeLibrary(String imports, @TempDir Path folder)
            throws Exception {
        JavaCompiler compiler = ToolProvider.getSystemJavaCompiler();
        assumeTrue(compiler != null, "this Java has no compiler");
        String page = new String(Files.readAllBytes(Paths.get("docs/javacpp.md")), StandardCharsets.UTF_8);
        String code = String.join("", matches("(?s)```java\n(.*?)```", page));
        Path source = Checks.write(folder.resolve("Guide.java"),
            imports + "public class Guide { public static void main(String[] args) {\n" + code + "}}");
        String classPath = Stream.of(System.getProperty("java.class.path").split(File.pathSeparator))
            .filter(jar -> !jar.endsWith("-linux-x86_64.jar"))
            .collect(Collectors.joining(File.pathSeparator, folder + File.pathSeparator, ""));
        assertEquals(0, compiler.run(null, null, null, "-proc:none", "-cp", classPath, source.toString()));
        String out = Child.succeed(Child.jvm("-cp", classPath, "Guide")).out;
        assertEquals(matches("// prints (.*)", code), Arrays.asList(out.split("\n")));
    }

    @Test
    void scalaWorkersAverageTheirWeights() throws Exception {
        String out = Child.succeed(
            Child.jvm("-Dferrocaffe.precision=fp32", "org.ferrocaffe.examples.AverageWeights")).out;
        // -Xcheck:jni may first remark on the signal handlers that NVRTC holds while it compiles.
        assertEquals("4.5 18.0", matches("(?m)^round 1: losses (.*) slope", out).get(0), out);
        // The workers close a tenth and four tenths of the gap to 3, so their mean closes a quarter.
        List<String> slopes = matches("slope (.*)", out);
        assertEquals(40, slopes.size());
        for (int round = 1; round <= slopes.size(); round++) {
            assertEquals(3 - 3 * Math.pow(0.75, round), Double.parseDouble(slopes.get(round - 1)), 1e-5);
        }
        assertEquals(30, Double.parseDouble(matches("f\\(10\\) = (.*)", out).get(0)), 1e-3);
    }
}
