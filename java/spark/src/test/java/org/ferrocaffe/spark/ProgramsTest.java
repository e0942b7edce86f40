package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.stream.Collectors;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The discovery script, and the demo as spark-submit runs it: with the JARs sent to executors that have nothing. */
class ProgramsTest {
    @TempDir
    Path folder;

    private String discover(String visible, String smi, int status) throws IOException, InterruptedException {
        Path tool = Files.write(folder.resolve("nvidia-smi"), Arrays.asList("#!/bin/sh", smi));
        assertTrue(tool.toFile().setExecutable(true));
        ProcessBuilder script = new ProcessBuilder("java/spark/find-gpus.sh");
        script.environment().compute("PATH", (name, path) -> folder + ":" + path);
        script.environment().compute("CUDA_VISIBLE_DEVICES", (name, old) -> visible);
        return Programs.run(script, status);
    }

    @Test
    void theDiscoveryScriptListsCudasIndices() throws IOException, InterruptedException {
        String three = "printf '0\\n1\\n2\\n'";
        assertEquals("{\"name\": \"gpu\", \"addresses\": [\"0\", \"1\", \"2\"]}", discover(null, three, 0));
        assertEquals("{\"name\": \"gpu\", \"addresses\": [\"0\", \"1\"]}", discover("5,GPU-ab,-1,2", three, 0));
        assertEquals("{\"name\": \"gpu\", \"addresses\": []}", discover("", three, 0));
        assertTrue(discover(null, "echo no driver; exit 9", 1).contains("no driver"));
    }

    @Test
    void theDiscoveryScriptCountsOpenClsGpus() throws IOException, InterruptedException {
        Path tool = Files.write(folder.resolve("clinfo"), Arrays.asList("#!/bin/sh",
            "echo '[POCL/0]    CL_DEVICE_TYPE    CL_DEVICE_TYPE_CPU'",
            "echo '[AMD/0]     CL_DEVICE_TYPE    CL_DEVICE_TYPE_GPU'"));
        assertTrue(tool.toFile().setExecutable(true));
        ProcessBuilder script = new ProcessBuilder("java/spark/find-gpus.sh");
        script.environment().compute("PATH", (name, path) -> folder + ":" + path);
        script.environment().put("FERROCAFFE_GPU_BACKEND", "opencl");
        script.environment().put("FERROCAFFE_OPENCL_DEVICES", "gpu");
        assertEquals("{\"name\": \"gpu\", \"addresses\": [\"0\"]}", Programs.run(script, 0));
    }

    @Test
    void anExecutorsSlotsAreCountedOnceAndItsRanksShareOneBarrier() throws IOException, InterruptedException {
        String own = System.getProperty("executor.class.path");
        String printed = Programs.run(new ProcessBuilder(Programs.java(WideExecutor.class.getName(), own)), 0);
        assertTrue(printed.matches("(?s).*slots: 4\n.*meetings: \\[3 at \\d+].*"), printed);
    }

    @Test
    void theDemoLearns() throws IOException, InterruptedException {
        String data = System.getenv("FERROCAFFE_FASHION_MNIST");
        assumeTrue(data != null, "FERROCAFFE_FASHION_MNIST is not set");
        assumeTrue("2.13".equals(System.getenv("SPARK_SCALA_VERSION")), "once is enough: it runs on Spark 4");
        String jars = Arrays.stream((System.getProperty("executor.class.path") + ":"
            + System.getProperty("programs.class.path")).split(":"))
            .filter(path -> path.matches(".*/ferrocaffe-[^/]*jar")).collect(Collectors.joining(","));
        String printed = Programs.run(new ProcessBuilder(System.getProperty("java.home") + "/bin/java",
            "@scripts/spark-java-options", "-XX:TieredStopAtLevel=1",
            "-Dlog4j2.configurationFile=examples/spark/log4j2.properties",
            "-cp", System.getenv("SPARK_HOME") + "/jars/*",
            "org.apache.spark.deploy.SparkSubmit", "--master", "local-cluster[2,1,1024]",
            "--conf", "spark.ui.enabled=false", "--conf", "spark.executor.extraJavaOptions=-XX:TieredStopAtLevel=1",
            "--jars", jars, "--class", "org.ferrocaffe.examples.TrainLeNetOnSpark", "spark-internal", data,
            folder.resolve("model").toString(), "200"), 0);
        assertTrue(printed.matches("(?s).*\naccuracy 0\\.[78]\\d+"), printed);
    }
}
