package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.net.HttpURLConnection;
import java.net.InetAddress;
import java.net.Proxy;
import java.net.ServerSocket;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/** Snapshots through Hadoop's S3A, on a SeaweedFS of the test's own on loopback. */
@Tag("clusters")
@Timeout(900)
class S3Test {
    private static final String HOST = "127.0.0.1";
    private static final String KEY = "test-key";
    private static final String SECRET = "test-secret";

    @TempDir
    Path folder;
    private final Map<String, Integer> ports = new HashMap<>();

    private Process startServer(String program) throws IOException {
        String identities = "{'identities': [{'name': 'test', 'actions': ['Admin', 'Read', 'Write', 'List'], "
            + "'credentials': [{'accessKey': '" + KEY + "', 'secretKey': '" + SECRET + "'}]}]}";
        List<String> command = new ArrayList<>(Arrays.asList(program, "server", "-ip=" + HOST, "-ip.bind=" + HOST,
            "-dir=" + Files.createDirectory(folder.resolve("data")), "-master.telemetry=false", "-master.peers=none",
            "-master.volumeSizeLimitMB=8", "-volume.max=64", "-volume.minFreeSpace=0", "-s3", "-s3.port.iceberg=0",
            "-s3.config=" + Cluster.write(folder.resolve("s3.json"), identities.replace('\'', '"'))));
        List<ServerSocket> held = new ArrayList<>();
        for (String part : new String[] {"master", "volume", "filer", "s3"}) {
            for (String flag : new String[] {part + ".port", part + ".port.grpc"}) {
                held.add(new ServerSocket(0, 1, InetAddress.getByName(HOST)));
                ports.put(flag, held.get(held.size() - 1).getLocalPort());
                command.add("-" + flag + "=" + ports.get(flag));
            }
        }
        for (ServerSocket socket : held) {
            socket.close();
        }
        return new ProcessBuilder(command).directory(folder.toFile()).redirectErrorStream(true)
            .redirectOutput(folder.resolve("log").toFile()).start();
    }

    /** Repeats a request until the server gives this status. */
    private void await(Process server, String method, String port, String path, int status) throws IOException {
        while (Background.pause(200)) {
            assertTrue(server.isAlive(), new String(Files.readAllBytes(folder.resolve("log")), StandardCharsets.UTF_8));
            HttpURLConnection request = (HttpURLConnection) URI.create("http://" + HOST + ":" + ports.get(port) + path)
                .toURL().openConnection(Proxy.NO_PROXY);
            request.setRequestMethod(method);
            try {
                if (request.getResponseCode() == status) {
                    return;
                }
            } catch (IOException e) {
                // It does not listen yet.
            }
        }
    }

    /** With a region and these credentials, S3A asks no other address for either. */
    private SparkSession session() {
        SparkSession session = Cluster.SPARK.newSession();
        String[] settings = {"endpoint", "http://" + HOST + ":" + ports.get("s3.port"), "endpoint.region", "us-east-1",
            "aws.credentials.provider", "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider", "access.key", KEY,
            "secret.key", SECRET, "path.style.access", "true", "connection.ssl.enabled", "false",
            "buffer.dir", folder.toString()};
        for (int index = 0; index < settings.length; index += 2) {
            session.conf().set("fs.s3a." + settings[index], settings[index + 1]);
        }
        return session;
    }

    @Test
    void aSecondRunOverwritesSnapshotsAndAThirdResumesThem() throws IOException, InterruptedException {
        String program = System.getenv("FERROCAFFE_SEAWEEDFS");
        assumeTrue(program != null, "FERROCAFFE_SEAWEEDFS is not set");
        Process server = startServer(program);
        try {
            await(server, "POST", "filer.port", "/buckets/runs/", HttpURLConnection.HTTP_CREATED);
            await(server, "GET", "s3.port", "/runs", HttpURLConnection.HTTP_FORBIDDEN);
            Dataset<Row> rows = Line.rows(session());
            String prefix = "s3a://runs/today/line";
            CaffeEstimator estimator = Line.estimator(folder, "max_iter: 2 snapshot: 1").setSnapshotPrefix(prefix);
            estimator.fit(rows);
            estimator.setLearningRate(0.3).fit(rows);
            CaffeModel resumed = estimator.setResumeFrom(prefix).setMaxIter(3).fit(rows);
            assertEquals("[[3]]", resumed.history().select("iteration").collectAsList().toString());
            assertArrayEquals(Line.weights(Line.estimator(folder, "max_iter: 3").setLearningRate(0.3).fit(rows)),
                Line.weights(resumed), 1e-6f);
        } finally {
            Programs.stop(server);
        }
    }
}
