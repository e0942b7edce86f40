package org.ferrocaffe.tests;

import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class BenchTest {
    @TempDir
    static Path folder;

    @BeforeAll
    static void writeNets() throws Exception {
        Child.succeed(new ProcessBuilder("python3", "-B", "bench/nets.py", folder.toString()));
    }

    @ParameterizedTest
    @ValueSource(strings = {"lenet", "cifar10_quick", "alexnet", "googlenet", "resnet50"})
    void ourDefinitionMatchesTheReference(String name) {
        String shared = System.getenv().getOrDefault("FERROCAFFE_SHARED", "../shared");
        Path reference = Paths.get(shared, "models/bench", name + ".prototxt");
        assumeTrue(Files.exists(reference) || "true".equals(System.getenv("CI")), reference + " is absent");
        assertIterableEquals(layers(reference), layers(folder.resolve(name + ".prototxt")));
    }

    /** Each layer as text, without the fields that only spell out a default. */
    private static List<String> layers(Path prototxt) {
        NetParameter net = new NetParameter();
        caffe.ReadProtoFromTextFileOrDie(prototxt.toString(), net);
        return IntStream.range(0, net.layer_size())
            .mapToObj(i -> net.layer(i).DebugString().getString()
                .replaceAll("(?m)^ *(stride: 1|pad: 0|group: 1|value: 0|loss_weight: 1|type: \"constant\")\n", "")
                .replaceAll(" *bias_filler \\{\\s*}\n", ""))
            .collect(Collectors.toList());
    }

    @Test
    void theTimingProgramReportsItsDeviceAndATime() throws Exception {
        String net = folder.resolve("lenet.prototxt").toString();
        String out = Child.succeed(Child.jvm("org.ferrocaffe.bench.TimeNet", "cpu", net)).out;
        assertTrue(out.matches("\\{\"ms\": \\d+\\.\\d+,.*\"precision\": \"fp32\", \"device\": \"CPU.*\"}\n"), out);
    }
}
