package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Map;

/** The stand-ins for NVIDIA's libraries, which {@code tests/stand-ins/build.sh} builds and explains. */
final class StandIns {
    private static final Path SCRIPT = Paths.get("tests/stand-ins/build.sh");
    private static Path built;

    private StandIns() {}

    /** Returns one of their folders, or skips the test where there is no checkout. */
    static synchronized Path folder(String name) throws IOException, InterruptedException {
        assumeTrue(Files.exists(SCRIPT), "there is no checkout");
        if (built == null) {
            Path folder = Files.createDirectories(Paths.get("build/stand-ins").toAbsolutePath());
            Child.succeed(new ProcessBuilder(SCRIPT.toString(), folder.toString()));
            built = folder;
        }
        return built.resolve(name);
    }

    /** Puts a command on the stand-ins for CUDA 13, with its cache and their log in a scratch folder. */
    static ProcessBuilder stage(ProcessBuilder command, Path scratch, String fault)
        throws IOException, InterruptedException {
        Map<String, String> variables = command.environment();
        variables.clear();
        variables.put("LD_LIBRARY_PATH", folder("driver").toString());
        variables.put("FERROCAFFE_CUDA_PATH", folder("cuda13").toString());
        variables.put("FERROCAFFE_CACHE_DIR", scratch.resolve("cache").toString());
        variables.put("STAND_IN_LOG", scratch.resolve("events").toString());
        variables.put("STAND_IN", fault);
        return command;
    }
}
