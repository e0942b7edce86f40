package org.ferrocaffe.spark;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Random;
import java.util.Set;
import java.util.SplittableRandom;
import java.util.stream.Collectors;
import java.util.stream.LongStream;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.catalyst.util.GenericArrayData;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.StructType;
import org.ferrocaffe.ShapeException;
import org.ferrocaffe.internal.Services;
import org.junit.jupiter.api.Test;
import scala.Tuple2;
import scala.collection.JavaConverters;

/** What a worker makes of its rows. No cluster is needed. */
class BatchesTest {
    /** The values of some batches, from a shard whose rows hold their own numbers. */
    private static List<Float> values(int rows, int batch, int first, int end) {
        String net = "layer { type: 'Input' top: 'x' input_param { shape { dim: " + batch + " } } }";
        Feed feed = new Feed(new Outline(Services.get().parseNet(net.getBytes(StandardCharsets.UTF_8), "net")),
            new StructType().add("x", "long"), new CaffeEstimator());
        Shard shard = new Shard(JavaConverters.asScalaIterator(LongStream.range(0, rows).mapToObj(row -> {
            byte[] record = new byte[feed.recordBytes];
            feed.pack(new GenericInternalRow(new Object[] {row}), feed.columns, record);
            return new Tuple2<>(row, record);
        }).iterator()), rows, 1);
        List<Float> values = new ArrayList<>();
        try (Batches batches = new Batches(shard, feed, true, 7, first, end, 1 + first % 3)) {
            for (int number = first; number < end; number++) {
                for (float value : batches.next()[0]) {
                    values.add(value);
                }
            }
        } finally {
            shard.close();
        }
        return values;
    }

    @Test
    void eachEpochHasEveryRowOnceWhereverARoundStarts() {
        Random random = new Random(3);
        for (int trial = 0; trial < 20; trial++) {
            int rows = 12 + random.nextInt(30);
            int batch = 2 + random.nextInt(50);
            int start = random.nextInt(rows);
            List<Float> all = values(rows, batch, 0, rows);
            for (int epoch = 0; epoch < batch; epoch++) {
                assertEquals(rows, new HashSet<>(all.subList(epoch * rows, (epoch + 1) * rows)).size());
            }
            assertNotEquals(all.subList(0, rows), all.subList(rows, 2 * rows));
            assertEquals(all.subList(start * batch, all.size()), values(rows, batch, start, rows));
        }
    }

    private static GenericArrayData array(Object... elements) {
        return new GenericArrayData(elements);
    }

    @Test
    void numbersComeInArraysOfAnyType() {
        Object[][] columns = {{"float", array(1f, 0f)}, {"double", array(1d, 0d)}, {"boolean", array(true, false)},
            {"array<bigint>", array(array(1L), array(0L))}, {"decimal", array(Decimal.apply(1), Decimal.apply(0))}};
        for (Object[] column : columns) {
            DataType type = DataType.fromDDL("array<" + column[0] + ">");
            ByteBuffer record = ByteBuffer.allocate(2 * Float.BYTES);
            new Numbers(2, type).pack(column[1], record);
            assertArrayEquals(new float[] {1, 0}, new float[] {record.getFloat(0), record.getFloat(Float.BYTES)});
            Numbers one = new Numbers(1, type);
            assertThrows(ShapeException.class, () -> one.pack(column[1], ByteBuffer.allocate(Float.BYTES)));
            assertThrows(IllegalArgumentException.class, () -> one.pack(array((Object) null), record));
        }
    }

    @Test
    void trainingTakesEveryCropAndItsMirrorImageButScoringTheCentre() {
        Images images = new Images(new int[] {1, 1, 1, 2}, new CaffeEstimator().setResize(1, 4).setMirror(true));
        byte[] pixels = {1, 2, 3, 4};
        float[] crop = new float[2];
        Set<String> seen = new HashSet<>();
        for (int seed = 0; seed < 100; seed++) {
            images.unpack(ByteBuffer.wrap(pixels), crop, 0, new SplittableRandom(seed));
            seen.add((int) crop[0] + "" + (int) crop[1]);
        }
        assertEquals(Arrays.asList("12", "21", "23", "32", "34", "43"),
            seen.stream().sorted().collect(Collectors.toList()));
        images.unpack(ByteBuffer.wrap(pixels), crop, 0, null);
        assertArrayEquals(new float[] {2, 3}, crop);
    }
}
