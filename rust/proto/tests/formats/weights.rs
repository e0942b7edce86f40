use std::fs;

use ferrocaffe_proto::schema::{BlobProto, BlobShape, LayerParameter, NetParameter, SolverState};
use ferrocaffe_proto::weights::{self, StoredBlob, StoredLayer};
use ferrocaffe_proto::{Result, encoding, files, hdf5, snapshot};
use prost::Message;
use prost::encoding::bytes::encode as encode_bytes;

use crate::shortest_time;
use crate::support::{Dice, assert_error, assert_refused, corpus, fuzz, sample};

fn input(name: &str) -> Result<Vec<StoredLayer>> {
    weights::read(&sample("inputs").join(name))
}

fn with_blobs(layers: Vec<StoredLayer>) -> Vec<StoredLayer> {
    layers.into_iter().filter(|layer| !layer.blobs.is_empty()).collect()
}

/// Decodes a file of one layer with one blob, which is given as wire bytes.
fn decode_blob(blob: &[u8]) -> Result<StoredBlob> {
    let (mut layer, mut net) = (b"\x0a\x02fc".to_vec(), Vec::new());
    encode_bytes(7, &blob.to_vec(), &mut layer);
    encode_bytes(100, &layer, &mut net);
    Ok(weights::decode(&net, "model")?.remove(0).blobs.remove(0).unwrap())
}

fn shaped(dim: &[i64]) -> BlobProto {
    BlobProto { shape: Some(BlobShape { dim: dim.to_vec() }), ..Default::default() }
}

fn random_blob(dice: &mut Dice, with_diff: bool) -> StoredBlob {
    let shape: Vec<usize> = (0..dice.below(5)).map(|_| dice.below(4) + usize::from(dice.below(9) > 0)).collect();
    let mut values = || (0..shape.iter().product()).map(|_: usize| dice.bits() as i32 as f32).collect();
    StoredBlob { data: values(), diff: if with_diff { values() } else { Vec::new() }, shape, legacy_shape: false }
}

#[test]
fn forks_files_give_the_same_weights() {
    let clean = with_blobs(input("clean.caffemodel").unwrap());
    assert_eq!(with_blobs(input("fork_field_clash.caffemodel").unwrap()), clean);
    assert_eq!(with_blobs(input("raw_fp16.caffemodel").unwrap()), clean);
}

#[test]
fn blobs_of_c3d_have_five_sizes() {
    let stored = |sizes: [u8; 5]| {
        let mut blob: Vec<u8> = (1..).zip(sizes).flat_map(|(number, size)| [number << 3, size]).collect();
        encode_bytes(6, &[1.5_f32, -2.0].map(f32::to_le_bytes).concat(), &mut blob);
        decode_blob(&blob).map(|blob| (blob.shape, blob.legacy_shape, blob.data))
    };
    assert_eq!(stored([1, 1, 2, 1, 1]).unwrap(), (vec![1, 1, 2, 1, 1], false, vec![1.5, -2.0]));
    assert_eq!(stored([1, 1, 1, 1, 2]).unwrap(), (vec![1, 1, 1, 2], true, vec![1.5, -2.0]));
    assert_error(stored([3, 1, 1, 1, 1]), &["needs 3 values"]);
}

#[test]
fn names_that_differ_only_in_invalid_bytes_stay_apart() {
    let layers = weights::read(&sample("hdf5/raw_names.caffemodel.h5")).unwrap();
    let named = |layer: &StoredLayer| (layer.name.clone(), layer.blobs[0].as_ref().unwrap().data[0]);
    let expected = [(encoding::string(b"caf\xe8"), 1.0), (encoding::string(b"caf\xe9"), 2.0)];
    assert_ne!(expected[0].0, expected[1].0);
    assert_eq!(layers.iter().map(named).collect::<Vec<_>>(), expected);
    assert_eq!(weights::decode(b"\xa2\x06\x06\x0a\x04caf\xe9", "model").unwrap()[0].name, expected[1].0);
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    weights::write_hdf5(&layers, &file).unwrap();
    assert!(fs::read(&file).unwrap().windows(4).any(|name| name == b"caf\xe9"));
    assert_eq!(weights::read(&file).unwrap(), layers);
}

#[test]
fn old_versions_give_the_weights_of_their_upgrades() {
    for case in ["v0_net", "v1_net", "v1_shared_params"].map(corpus) {
        let [old, new] = ["weights", "upgraded"].map(|name| weights::read(&case.join(format!("{name}.caffemodel"))));
        assert_eq!(with_blobs(old.unwrap()), with_blobs(new.unwrap()));
    }
}

#[test]
fn every_encoding_of_values_loads() {
    let with = |values: &[u8]| decode_blob(&[&shaped(&[2]).encode_to_vec(), values].concat()).map(|blob| blob.data);
    assert_eq!(with(b"\x2d\0\0\x80\x3f\x2d\0\0\0\xc0").unwrap(), [1.0, -2.0], "unpacked floats");
    assert_eq!(with(b"\x41\0\0\0\0\0\0\xf0\x3f\x42\x08\0\0\0\0\0\0\0\xc0").unwrap(), [1.0, -2.0], "doubles");
    assert_eq!(with(b"\x50\x01\x62\x08\0\0\x80\x3f\0\0\0\xc0").unwrap(), [1.0, -2.0], "raw floats");
    assert_eq!(with(b"\x50\x02\x62\x04\x01\0\0\xfc").unwrap(), [2f32.powi(-24), f32::NEG_INFINITY], "raw halves");
    assert_error(with(b"\x50\x03\x62\x01\0"), &["model", "\"fc\"", "type 3"]);
    assert_error(with(b"\x2a\x03\0\0\0"), &["whole number"]);
    assert_error(with(b"\x2d\0\0\0\0"), &["\"fc\"", "[2]", "has 1"]);
}

#[test]
fn hdf5_datasets_may_hold_halves() {
    use hdf5_pure::{Datatype, DatatypeByteOrder, FileBuilder, FloatingPointLayout};
    let layout = FloatingPointLayout {
        bit_offset: 0,
        bit_precision: 16,
        exponent_location: 10,
        exponent_size: 5,
        mantissa_location: 0,
        mantissa_size: 10,
        exponent_bias: 15,
    };
    let half = Datatype::FloatingPoint { size: 2, byte_order: DatatypeByteOrder::LittleEndian, layout };
    let (mut builder, file) = (FileBuilder::new(), tempfile::NamedTempFile::new().unwrap());
    builder.create_dataset("data").with_raw_data(half, vec![0, 0x3c, 0, 0xc1], 2);
    builder.write(file.path()).unwrap();
    let dataset = hdf5::Reader::open(file.path()).unwrap().root().required_dataset("data").unwrap();
    assert_eq!(dataset.read().unwrap(), [1.0, -2.5]);
}

#[test]
fn wrong_files_are_named_for_what_they_are() {
    assert_error(input("empty.caffemodel"), &["empty.caffemodel", "0 bytes"]);
    assert_error(input("truncated.caffemodel"), &["truncated.caffemodel", "is truncated"]);
    assert_error(input("lfs_pointer.caffemodel"), &["lfs_pointer.caffemodel", "Git LFS"]);
    assert_error(input("clean.prototxt"), &["clean.prototxt", "swapped"]);
    assert_error(weights::decode(b"\n<!DOCTYPE html>", "model"), &["HTML"]);
    let mean = corpus("lmdb_mean_file_crop/mean.binaryproto");
    assert_error(weights::read(&mean), &["mean file"]);
    assert_error(weights::read(&corpus("hdf5data_plain/part0.h5")), &["part0.h5", "group \"data\""]);
    assert_error(weights::read_blob(&sample("inputs/clean.caffemodel")), &["this is a weights file"]);
    assert_error(snapshot::read_state(&mean), &["mean file"]);
    for model in [sample("inputs/clean.caffemodel"), corpus("caffemodel_h5_plain/weights.caffemodel.h5")] {
        assert_error(snapshot::read_state(&model), &[".solverstate is needed"]);
        let bytes = fs::read(model).unwrap();
        assert_error(weights::decode(&bytes[..bytes.len() / 2], "model"), &["model", "truncated"]);
    }
}

#[test]
fn impossible_shapes_are_refused() {
    let cases: [(&[i64], _); 4] =
        [(&[1 << 16, 1 << 15], "limit"), (&[0, 1 << 40, 1 << 40], "limit"), (&[-1], "-1"), (&[1; 33], "axes")];
    for (dim, fact) in cases {
        assert_refused(|| decode_blob(&shaped(dim).encode_to_vec()), &["\"fc\"", fact]);
        assert_refused(|| StoredBlob::from_proto(&shaped(dim)), &[fact]);
    }
    assert_refused(|| decode_blob(&shaped(&[1 << 30]).encode_to_vec()), &["has 0"]);
}

#[test]
fn an_hdf5_dataset_cannot_claim_more_than_its_file_holds() {
    let original = fs::read(corpus("hdf5data_plain/part0.h5")).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("claims.h5");
    let data = |path| hdf5::Reader::open(path)?.root().required_dataset("data");
    fs::write(&path, &original).unwrap();
    let shape: Vec<u8> =
        data(&path).unwrap().shape().unwrap().iter().flat_map(|&size| (size as u64).to_le_bytes()).collect();
    for (rows, fact) in [(1u64 << 22, "claims"), (1 << 40, "limit")] {
        let mut bytes = original.clone();
        // The shape, and then the largest shape that the dataset may grow to.
        for at in (0..bytes.len()).filter(|&at| original[at..].starts_with(&shape)) {
            bytes[at..at + 8].copy_from_slice(&rows.to_le_bytes());
        }
        fs::write(&path, bytes).unwrap();
        assert_refused(|| data(&path)?.read(), &["claims.h5", "/data", fact]);
    }
}

#[test]
fn an_hdf5_chunk_cannot_claim_more_than_its_file_holds() {
    let mut bytes = fs::read(corpus("hdf5data_gzip_two_files/part0.h5")).unwrap();
    // A node of a chunk index: its header, then the size of its first chunk.
    let node = bytes.windows(5).position(|head| head == b"TREE\x01").unwrap();
    bytes[node + 24..node + 28].fill(0xff);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let read = || hdf5::Reader::open(file.path())?.root().required_dataset("data")?.read();
    assert_refused(read, &["/data", "beyond the end"]);
}

#[test]
fn random_weights_and_states_survive_both_formats() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("file");
    for seed in 0..20 {
        let mut dice = Dice(seed);
        let mut layer = |name: &str| StoredLayer {
            name: name.into(),
            blobs: (0..=dice.below(12)).map(|_| Some(random_blob(&mut dice, seed % 2 == 0))).collect(),
            input: None,
        };
        let mut layers = ["conv1", "conv1/3x3", "conv1/3x3/bn", "inception/pool", "é #"].map(&mut layer).to_vec();
        let protos = |layer: &StoredLayer| layer.blobs.iter().flatten().cloned().map(StoredBlob::into_proto).collect();
        let stored = |layer: &StoredLayer| LayerParameter {
            name: Some(layer.name.clone()),
            blobs: protos(layer),
            ..Default::default()
        };
        files::write_binary(&NetParameter { layer: layers.iter().map(stored).collect(), ..Default::default() }, &path)
            .unwrap();
        assert_eq!(weights::read(&path).unwrap(), layers);

        let learned_net = Some("é/net.caffemodel".into());
        let mut state = SolverState {
            iter: Some(7),
            learned_net,
            current_step: Some(2),
            history: protos(&layers[0]),
            minimum_loss: Some(0.5),
            iter_last_event: Some(3),
        };
        state.history.iter_mut().for_each(|blob| blob.diff.clear());
        for write in [files::write_binary, snapshot::write_state_hdf5] {
            write(&state, &path).unwrap();
            assert_eq!(snapshot::read_state(&path).unwrap(), state);
            assert_error(weights::read(&path), &["a solver state"]);
        }

        layers[1].blobs.insert(0, None);
        weights::write_hdf5(&layers, &path).unwrap();
        assert_eq!(weights::read(&path).unwrap(), layers);
        assert_eq!(weights::decode(&fs::read(&path).unwrap(), "model").unwrap(), layers);
    }
}

#[test]
fn hdf5_weights_of_many_layers_are_read_in_linear_time() {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let seconds = |count: usize| {
        let blobs = vec![Some(random_blob(&mut Dice(1), true))];
        let layer = |index| StoredLayer { name: format!("layer{index:04}"), blobs: blobs.clone(), input: None };
        let layers: Vec<_> = (0..count).map(layer).collect();
        weights::write_hdf5(&layers, &file).unwrap();
        shortest_time(|| assert!(weights::read(&file).unwrap() == layers))
    };
    let ratio = seconds(5000) / seconds(500);
    assert!(ratio < 50.0, "ten times the layers took {ratio} times as long");
}

#[test]
fn legacy_shapes_stay_legacy() {
    let blob = weights::read_blob(&corpus("lmdb_mean_file_legacy_fields/mean.binaryproto")).unwrap();
    assert!(blob.legacy_shape);
    assert_eq!(StoredBlob::from_proto(&blob.clone().into_proto()).unwrap(), blob);
}

#[test]
fn mutated_weights_and_states_are_refused_or_read() {
    for path in [
        sample("inputs/raw_fp16.caffemodel"),
        corpus("v0_net/weights.caffemodel"),
        corpus("blobs_double/weights.caffemodel"),
    ] {
        fuzz(&fs::read(path).unwrap(), 4000, |bytes| weights::decode(bytes, "model").is_ok());
    }
    let model = fs::read(corpus("caffemodel_h5_shared_params/weights.caffemodel.h5")).unwrap();
    fuzz(&model, 2000, |bytes| weights::decode(bytes, "model").is_ok());

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("file");
    let history = vec![random_blob(&mut Dice(1), false).into_proto()];
    let state = SolverState { iter: Some(1), learned_net: Some("net".into()), history, ..SolverState::default() };
    for write in [files::write_binary, snapshot::write_state_hdf5] {
        write(&state, &path).unwrap();
        fuzz(&fs::read(&path).unwrap(), 300, |bytes| {
            fs::write(&path, bytes).is_ok() && snapshot::read_state(&path).is_ok()
        });
    }
    fuzz(&fs::read(corpus("hdf5data_gzip_two_files/part0.h5")).unwrap(), 1000, |bytes| {
        fs::write(&path, bytes).unwrap();
        hdf5::Reader::open(&path).and_then(|file| file.root().required_dataset("data")?.read()).is_ok()
    });
}
