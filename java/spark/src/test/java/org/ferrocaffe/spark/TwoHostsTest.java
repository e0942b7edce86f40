package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.UUID;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/**
 * A standalone cluster with Spark's default timeouts, in two network namespaces that have one link and no other route.
 * Each has a worker, and the first the master and the driver too.
 */
@Tag("clusters")
@Timeout(900)
class TwoHostsTest {
    private static final String[] ADDRESSES = {"10.0.0.1", "10.0.0.2"};
    private static final String MASTER = "spark://" + ADDRESSES[0] + ":7077";

    @TempDir
    Path folder;
    private final List<String> hosts = new ArrayList<>();
    private final List<Process> daemons = new ArrayList<>();

    private boolean addHost() throws InterruptedException {
        String name = "ferrocaffe-" + UUID.randomUUID();
        try {
            return new ProcessBuilder("ip", "netns", "add", name).inheritIO().start().waitFor() == 0 && hosts.add(name);
        } catch (IOException e) {
            return false;
        }
    }

    private ProcessBuilder on(int host, String... arguments) {
        ProcessBuilder program = new ProcessBuilder("ip", "netns", "exec", hosts.get(host));
        program.command().addAll(Programs.java(arguments));
        program.environment().put("SPARK_LOCAL_IP", ADDRESSES[host]);
        program.environment().put("SPARK_LOCAL_HOSTNAME", ADDRESSES[host]);
        program.environment().put("SPARK_LOCAL_DIRS", folder.resolve("local" + host).toString());
        program.environment().put("JAVA_HOME", System.getProperty("java.home"));
        return program;
    }

    private void start(int host, String... arguments) throws IOException {
        daemons.add(on(host, arguments).redirectErrorStream(true)
            .redirectOutput(folder.resolve("daemon" + daemons.size()).toFile()).start());
    }

    @AfterEach
    void removeTheHosts() throws IOException, InterruptedException {
        for (Process daemon : daemons) {
            daemon.destroyForcibly().waitFor();
        }
        for (String host : hosts) {
            // The executors that the workers started.
            for (String process : Programs.run("ip", "netns", "pids", host).split("\\s+")) {
                if (!process.isEmpty()) {
                    new ProcessBuilder("sh", "-c", "kill -9 " + process).start().waitFor();
                }
            }
            Programs.run("ip", "netns", "delete", host);
        }
    }

    private static String fact(String printed, String name) {
        Matcher line = Pattern.compile("(?m)^" + name + ": (.*)").matcher(printed);
        assertTrue(line.find(), printed);
        return line.group(1);
    }

    @ParameterizedTest
    @ValueSource(strings = {"average", "allreduce"})
    void trainingCrossesTheLinkAndEndsWithinAMinuteOfItsCut(String mode) throws IOException, InterruptedException {
        assumeTrue(addHost() && addHost(), "this machine does not let `ip netns add` make network namespaces");
        Programs.run("ip", "-n", hosts.get(0), "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns",
            hosts.get(1));
        for (int host = 0; host < 2; host++) {
            Programs.run("ip", "-n", hosts.get(host), "address", "add", ADDRESSES[host] + "/30", "dev", "wire");
            for (String link : Arrays.asList("lo", "wire")) {
                Programs.run("ip", "-n", hosts.get(host), "link", "set", link, "up");
            }
        }
        start(0, "org.apache.spark.deploy.master.Master");
        for (int host = 0; host < 2; host++) {
            start(host, "org.apache.spark.deploy.worker.Worker", "--cores", "1", "--memory", "1g", "--work-dir",
                folder.resolve("work" + host).toString(), MASTER);
        }
        String printed = Programs.run(on(0, CutLink.class.getName(), MASTER, mode, folder.toString(),
            System.getProperty("executor.class.path"), "ip", "-n", hosts.get(1), "link", "set", "wire", "down"), 0);
        System.out.println(mode + " ended " + fact(printed, "seconds") + " s after the cut");
        assertEquals("true", fact(printed, "in time"), printed);
        if ("average".equals(mode)) {
            assertEquals(fact(printed, "whole"), fact(printed, "cut"), printed);
        } else {
            assertTrue(fact(printed, "cut").contains("needs slots for 2 tasks"), printed);
        }
        assertTrue(Integer.parseInt(fact(printed, "seconds")) < 60, printed);
    }
}
