package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.nio.IntBuffer;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.Caffe;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatBlobVector;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.bytedeco.javacpp.caffe.StringVector;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class PointerTest {
    private final FloatBlob blob = new FloatBlob(new int[] {2, 3});

    @BeforeEach
    void count() {
        blob.mutable_cpu_data().put(new float[] {0, 1, 2, 3, 4, 5});
    }

    @Test
    void indicesCountFromThePosition() {
        FloatPointer view = blob.cpu_data().position(2);
        assertEquals(3, view.get(1));
        view.put(new float[] {9, 8, 7}, 1, 2);
        assertArrayEquals(new float[] {0, 1, 8, 7, 4, 5}, Checks.read(blob.cpu_data()));
        assertEquals(4, view.getPointer(1).get(1));
        assertEquals(view.address() + 4, view.getPointer(1).address());
        assertEquals(7, blob.data_at(1, 0, 0, 0));
        assertEquals(4, view.asBuffer().remaining());
        assertEquals(8, view.asBuffer().get());
    }

    @Test
    void everyAccessIsChecked() {
        FloatPointer view = blob.cpu_data();
        for (long index : new long[] {-1, 6, 1L << 32, Long.MAX_VALUE, Long.MIN_VALUE}) {
            assertThrows(IndexOutOfBoundsException.class, () -> view.get(index));
            assertThrows(IndexOutOfBoundsException.class, () -> view.put(index, 1));
            assertThrows(IndexOutOfBoundsException.class, () -> blob.shape().get(index));
            assertThrows(IndexOutOfBoundsException.class, () -> blob.shape_string().get(index == 6 ? 99 : index));
        }
        assertThrows(IndexOutOfBoundsException.class, () -> view.put(new float[7]));
        assertThrows(IndexOutOfBoundsException.class, () -> view.get(new float[2], 1, 2));
        assertThrows(IndexOutOfBoundsException.class, () -> blob.cpu_data().limit(7).zero());
        assertThrows(IndexOutOfBoundsException.class, () -> view.put(new FloatBlob(new int[] {7}).cpu_data()));
        assertArrayEquals(new float[] {0, 1, 2, 3, 4, 5}, Checks.read(view));
    }

    @Test
    void wholePointerOperationsCoverPositionToLimit() {
        blob.mutable_cpu_data().position(1).limit(3).zero();
        blob.mutable_cpu_diff().position(4).put(blob.cpu_data().position(3).limit(5));
        assertArrayEquals(new float[] {0, 0, 0, 3, 4, 5}, Checks.read(blob.cpu_data()));
        assertArrayEquals(new float[] {0, 0, 0, 0, 3, 4}, Checks.read(blob.cpu_diff()));
    }

    @Test
    void viewsWorkWithJavaCppsOwnPointers() {
        try (FloatPointer own = new FloatPointer(new float[] {7, 8}); IntPointer shape = new IntPointer(3, 2)) {
            blob.mutable_cpu_data().position(1).put(own);
            own.put(blob.cpu_data().position(2).limit(4));
            assertArrayEquals(new float[] {8, 3}, Checks.read(own));
            blob.Reshape(shape);
        }
        assertEquals(3, blob.shape(-2));
        assertEquals(7, new BytePointer(blob.cpu_data()).getFloat(4));
        assertEquals("3 2 (6)", new BytePointer(blob.shape_string()).limit(0).getString());
    }

    @Test
    void aReshapeRetiresViewsOnlyBeyondTheCapacity() {
        FloatPointer view = blob.cpu_data();
        blob.Reshape(new int[] {4});
        assertEquals(4, blob.cpu_data().limit());
        assertEquals(5, view.get(5));
        blob.Reshape(IntBuffer.wrap(new int[] {7}));
        assertFails(IllegalStateException.class, () -> view.get(0), "reshaped");
        assertArrayEquals(new float[7], Checks.read(blob.cpu_data()));
    }

    @Test
    void aViewTakenWhileTheBlobWasSmallDoesNotLimitLaterOnes() {
        FloatBlob other = new FloatBlob(new int[] {6});
        other.Reshape(new int[] {2});
        other.mutable_cpu_data().put(1, 3);
        other.Reshape(new int[] {6});
        assertArrayEquals(new float[] {0, 3, 0, 0, 0, 0}, Checks.read(other.cpu_data()));
    }

    @Test
    void aBlobBeyondTwoGibibytesIsAddressable() {
        int count = (1 << 29) + 8;
        try (FloatBlob large = new FloatBlob(new int[] {count})) {
            FloatPointer view = large.mutable_cpu_data();
            view.position((1 << 29) - 1).put(new float[] {1, 2, 3});
            assertArrayEquals(new float[] {1, 2, 3}, new float[] {view.get(0), view.get(1), view.get(2)});
            assertEquals(3, view.asBuffer().get(2));
        }
    }

    @Test
    void emptyBlobsAndStringsWork() {
        assertEquals(0, new FloatBlob().count());
        assertEquals(0, Checks.read(new FloatBlob().cpu_data()).length);
        assertEquals(1, new FloatBlob(new int[0]).count());
        assertEquals("", new NetParameter().name().getString());
    }

    @Test
    void vectorsResizeAndCheckIndices() {
        StringVector names = new StringVector("a", "b").push_back("c");
        assertEquals("c", names.pop_back().getString());
        names.resize(3);
        assertEquals("", names.get(2).getString());
        assertThrows(IndexOutOfBoundsException.class, () -> names.get(3));
        FloatBlobVector blobs = new FloatBlobVector(3);
        assertNull(blobs.get(0));
        assertEquals(1, blobs.put(blob).size());
        assertEquals(blob, blobs.get(0));
    }

    @Test
    void javaCppsLoaderAcceptsBothLayouts() {
        Loader.load(caffe.class);
        Loader.load(Caffe.class);
        Loader.load(org.bytedeco.caffe.Caffe.class);
        try (org.bytedeco.caffe.FloatNet net =
                new org.bytedeco.caffe.FloatNet(Cifar.PROTOTXT, org.bytedeco.caffe.global.caffe.TEST)) {
            assertEquals("100 10 (1000)", net.blob_by_name("prob").shape_string().getString());
        }
    }
}
