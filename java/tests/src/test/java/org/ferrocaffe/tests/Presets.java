package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.File;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** A release of JavaCPP from Maven Central, with its presets. The build names their JARs in system properties. */
final class Presets {
    final boolean isLegacy;
    private final List<String> jars;

    /** Skips the test where the JARs are absent, as they are in the bundle. */
    Presets(String release) {
        String path = System.getProperty("presets." + release);
        assertTrue(path != null || !"true".equals(System.getenv("CI")), "the presets " + release + " are missing");
        assumeTrue(path != null, "the presets " + release + " are missing");
        isLegacy = !release.startsWith("1.5");
        jars = Arrays.asList(path.split(File.pathSeparator));
    }

    /** The tests' own class path, which has the newest JavaCPP and no OpenCV. */
    static List<String> newest() {
        return Arrays.asList(System.getProperty("java.class.path").split(File.pathSeparator));
    }

    private static boolean is(String jar, String artifact) {
        return new File(jar).getName().startsWith(artifact + "-");
    }

    private static List<String> without(List<String> jars, String... artifacts) {
        return jars.stream().filter(jar -> Stream.of(artifacts).noneMatch(artifact -> is(jar, artifact)))
            .collect(Collectors.toList());
    }

    List<String> real() {
        return jars;
    }

    String caffeJar() {
        return jars.stream().filter(jar -> is(jar, "caffe") && !jar.contains("-linux-")).findFirst().get();
    }

    /** With Ferrocaffe in place of the Caffe preset. */
    List<String> ours() {
        List<String> path = without(jars, "caffe", "hdf5");
        path.addAll(without(newest(), "javacpp"));
        return path;
    }

    /** The same without OpenCV, so that JavaCPP has no native code. */
    List<String> oursAlone() {
        return without(ours(), "opencv", "openblas");
    }

    /** Ferrocaffe and this release's OpenCV on the newest JavaCPP. */
    List<String> oursOnNewest() {
        List<String> path = without(jars, "caffe", "hdf5", "javacpp");
        path.addAll(newest());
        return path;
    }
}
