package org.ferrocaffe.platformcheck;

import static org.ferrocaffe.platformcheck.Main.require;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.ferrocaffe.Model;
import org.ferrocaffe.Predictor;
import org.ferrocaffe.Tensor;

/** Runs a published model on its stored input, with the tolerances of {@code tests/suite/pretrained.rs}. */
final class TrainedModel {
    static final List<String> NAMES =
        Arrays.asList("mtcnn_pnet", "mtcnn_rnet", "ultraface_slim", "wechat_qr_detect", "wechat_qr_sr");

    private static final double ABSOLUTE_TOLERANCE = 2e-5;
    private static final double RELATIVE_TOLERANCE = 1e-3;

    private TrainedModel() {}

    static void givesItsStoredOutputs(Path folder) throws IOException {
        byte[] file = Files.readAllBytes(folder.resolve("tensors.safetensors"));
        Map<String, Tensor> expected = tensors(file, "output");
        try (Model model = Model.load(folder.resolve("deploy.prototxt"), folder.resolve("weights.caffemodel"));
            Predictor predictor = model.newPredictor()) {
            predictor.predict(tensors(file, "input"), expected.keySet().toArray(new String[0]))
                .forEach((name, actual) -> compare(name, expected.get(name), actual));
        }
    }

    private static void compare(String name, Tensor expected, Tensor actual) {
        require(Arrays.equals(expected.shape(), actual.shape()), name + " is " + actual + ", not " + expected);
        float[] values = actual.toArray();
        float[] right = expected.toArray();
        double worst = 0;
        double errors = 0;
        double norm = 0;
        for (int i = 0; i < right.length; i++) {
            double error = Math.abs(values[i] - right[i]);
            worst = Math.max(worst, error);
            errors += error * error;
            norm += right[i] * right[i];
        }
        double relative = Math.sqrt(errors / norm);
        require(worst <= ABSOLUTE_TOLERANCE && relative <= RELATIVE_TOLERANCE,
            name + " is off by up to " + worst + ", and by " + relative + " of its norm");
    }

    /** The tensors called {@code ROLE/NAME}, by name. */
    private static Map<String, Tensor> tensors(byte[] file, String role) {
        int length = (int) ByteBuffer.wrap(file).order(ByteOrder.LITTLE_ENDIAN).getLong();
        Matcher entry = Pattern
            .compile("\"" + role + "/([^\"]+)\":\\{\"dtype\":\"F32\",\"shape\":\\[([\\d,]+)],"
                + "\"data_offsets\":\\[(\\d+),(\\d+)]")
            .matcher(new String(file, Long.BYTES, length, StandardCharsets.UTF_8));
        Map<String, Tensor> tensors = new TreeMap<>();
        while (entry.find()) {
            int start = Integer.parseInt(entry.group(3));
            ByteBuffer bytes =
                ByteBuffer.wrap(file, Long.BYTES + length + start, Integer.parseInt(entry.group(4)) - start);
            int[] shape = Arrays.stream(entry.group(2).split(",")).mapToInt(Integer::parseInt).toArray();
            tensors.put(entry.group(1), Tensor.of(bytes.order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer(), shape));
        }
        require(!tensors.isEmpty(), "the file has no " + role);
        return tensors;
    }
}
