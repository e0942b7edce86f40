package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.Checks.assertFails;
import static org.ferrocaffe.tests.Checks.read;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.nio.file.Path;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.caffe;
import org.bytedeco.javacpp.caffe.Cursor;
import org.bytedeco.javacpp.caffe.DB;
import org.bytedeco.javacpp.caffe.Datum;
import org.bytedeco.javacpp.caffe.FloatBlob;
import org.bytedeco.javacpp.caffe.FloatDataTransformer;
import org.bytedeco.javacpp.caffe.FloatNet;
import org.bytedeco.javacpp.caffe.NetParameter;
import org.bytedeco.javacpp.caffe.SolverParameter;
import org.bytedeco.javacpp.caffe.Transaction;
import org.bytedeco.javacpp.caffe.TransformationParameter;
import org.ferrocaffe.FileException;
import org.ferrocaffe.ShapeException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class JavaCppDataTest {
    private static final String IMAGE = "tests/data/inputs/images/a.png";

    private static Datum pixels() {
        return Line.parse("channels: 1 height: 3 width: 3 label: 7 "
            + "data: '\\001\\002\\003\\000\\377\\006\\007\\010\\011'", new Datum());
    }

    @ParameterizedTest
    @ValueSource(strings = {"lmdb", "leveldb"})
    void aDatabaseKeepsCommittedRecordsInOrder(String backend, @TempDir Path folder) {
        String path = folder.resolve("db").toString();
        try (DB db = caffe.GetDB(backend)) {
            db.Open(path, caffe.NEW);
            Transaction transaction = db.NewTransaction();
            transaction.Put("b", "text");
            transaction.Commit();
            transaction.Put("never", "committed");
        }
        DB db = caffe.GetDB(backend);
        assertFails(FileException.class, () -> db.Open(path, caffe.NEW), path);
        db.Open(path, caffe.WRITE);
        Transaction transaction = db.NewTransaction();
        transaction.Put(new BytePointer("a"), pixels().SerializeAsString());
        transaction.Commit();
        db.Open(path, caffe.READ);
        assertFails(IllegalStateException.class, db::NewTransaction, "writing");

        Cursor cursor = db.NewCursor();
        Datum datum = new Datum();
        assertTrue(datum.ParseFromString(cursor.value()));
        assertEquals(pixels().DebugString().getString(), datum.DebugString().getString());
        cursor.Next();
        assertEquals("b text", cursor.key().getString() + " " + cursor.value().getString());
        cursor.Next();
        assertFalse(cursor.valid());
        assertThrows(IllegalStateException.class, cursor::key);
        cursor.SeekToFirst();
        assertEquals("a", cursor.key().getString());
        db.Close();
        assertFails(IllegalStateException.class, cursor::Next, "closed");
    }

    @Test
    void aSolversRankChoosesItsTrainingSamples(@TempDir Path folder) {
        String path = folder.resolve("db").toString();
        try (DB db = caffe.GetDB("lmdb")) {
            db.Open(path, caffe.NEW);
            Transaction transaction = db.NewTransaction();
            for (int label = 0; label < 6; label++) {
                Datum datum = pixels();
                datum.set_label(label);
                transaction.Put(new BytePointer("key" + label), datum.SerializeAsString());
            }
            transaction.Commit();
        }
        String layer = "layer { name: 'in' type: 'Data' top: 'x' top: 'label' data_param { batch_size: 3 source: '"
            + path + "' } }";
        caffe.Caffe.set_solver_count(2);
        caffe.Caffe.set_solver_rank(1);
        try (FloatNet training = new FloatNet(Line.parse("state { phase: TRAIN } " + layer, new NetParameter()));
                FloatNet testing = new FloatNet(Line.parse(layer, new NetParameter()))) {
            training.Forward();
            testing.Forward();
            assertArrayEquals(new float[] {1, 3, 5}, read(training.blob_by_name("label").cpu_data()));
            assertArrayEquals(new float[] {0, 1, 2}, read(testing.blob_by_name("label").cpu_data()));
        } finally {
            caffe.Caffe.set_solver_rank(0);
            caffe.Caffe.set_solver_count(1);
        }
    }

    @Test
    void imagesBecomeDatums() {
        Datum raw = new Datum();
        Datum file = new Datum();
        assertTrue(caffe.ReadImageToDatum(IMAGE, 3, raw) && caffe.ReadFileToDatum(IMAGE, 3, file));
        assertEquals(new File(IMAGE).length(), file.data().limit());
        assertTrue(caffe.DecodeDatum(file, true));
        assertFalse(caffe.DecodeDatum(file, true));
        assertEquals(raw.DebugString().getString(), file.DebugString().getString());

        assertTrue(caffe.ReadImageToDatum(IMAGE, 4, 5, 6, false, raw));
        assertFalse(caffe.ReadImageToDatum("no/such.png", 0, raw));
        assertFalse(caffe.ReadImageToDatum(Cifar.PROTOTXT, 0, raw));
        assertArrayEquals(new int[] {4, 1, 5, 6}, new int[] {raw.label(), raw.channels(), raw.height(), raw.width()});
    }

    @Test
    void aTransformerCropsSubtractsAndScales() {
        FloatDataTransformer transformer = new FloatDataTransformer(
            Line.parse("crop_size: 1 mean_value: 5 scale: 0.5", new TransformationParameter()), caffe.TEST);
        transformer.InitRand();
        FloatBlob out = new FloatBlob(2, 1, 1, 1);
        transformer.Transform(pixels(), out);
        assertArrayEquals(new float[] {125, 0}, read(out.cpu_data()));
        FloatBlob in = new FloatBlob(2, 1, 3, 3);
        in.mutable_cpu_data().put(4, 7).put(13, 9);
        transformer.Transform(in, out);
        assertArrayEquals(new float[] {1, 2}, read(out.cpu_data()));
        assertFails(ShapeException.class, () -> transformer.Transform(pixels(), in), "do not fit");
    }

    @Test
    void oldMessagesAreUpgradedOnRequest() {
        NetParameter net = Line.parse("layers { name: 'r' type: RELU }", new NetParameter());
        assertTrue(caffe.UpgradeNetAsNeeded("old", net));
        assertEquals("ReLU", net.layer(0).type().getString());
        SolverParameter solver = Line.parse("solver_type: ADAM", new SolverParameter());
        assertTrue(caffe.UpgradeSolverAsNeeded("old", solver));
        assertEquals("Adam", solver.type().getString());
    }
}
