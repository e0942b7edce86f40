//! Links, and files that grow. `tests/data/hdf5/make.py` says what the samples hold.

use std::fs;
use std::path::Path;

use ferrocaffe_proto::hdf5::{Appender, Reader, Rows};
use ferrocaffe_proto::{Result, weights};

use crate::support::{Dice, assert_error, assert_refused, fuzz, sample};

fn values(file: &Path, name: &str) -> Result<Vec<f32>> {
    Reader::open(file)?.root().required_dataset(name)?.read()
}

#[test]
fn soft_links_are_followed_in_every_kind_of_group() {
    for file in ["symbol_table.h5", "user_block.h5", "dense.h5"] {
        let path = sample("hdf5").join(file);
        for name in ["store/values", "soft", "chain", "folder/relative", "/folder/values"] {
            assert_eq!(values(&path, name).unwrap(), [1.0, 2.0], "{file}: {name}");
        }
        assert_error(values(&path, "dangling"), &[file, "/dangling", "soft link to \"/absent\" is dangling"]);
        assert_refused(|| values(&path, "cycle"), &[file, "/cycle", "part of a cycle"]);
        assert_error(values(&path, "data"), &["no dataset \"data\"", "\"chain\""]);
    }
    for index in 0..100 {
        assert_eq!(values(&sample("hdf5/dense.h5"), &format!("copy{index}")).unwrap(), [1.0, 2.0]);
    }
}

#[test]
fn external_links_are_followed_from_the_files_folder() {
    for file in ["user_block.h5", "dense.h5"] {
        let path = sample("hdf5").join(file);
        for name in ["external", "moved"] {
            assert_eq!(values(&path, name).unwrap(), [1.0, 2.0], "{file}: {name}");
        }
        assert_error(values(&path, "no_file"), &[file, "/no_file", "\"absent.h5\"", "no such file"]);
        assert_error(values(&path, "no_object"), &[file, "\"/absent\" in \"symbol_table.h5\" is dangling"]);
        assert_refused(|| values(&path, "external_cycle"), &[file, "part of a cycle"]);
    }
}

#[test]
fn layers_and_blobs_may_be_links() {
    let path = sample("hdf5/linked.caffemodel.h5");
    let layers = weights::read(&path).unwrap();
    let blobs = layers.iter().flat_map(|layer| layer.blobs.iter().flatten().map(|blob| (&*layer.name, &blob.data[..])));
    assert_eq!(blobs.collect::<Vec<_>>(), [("blobs", &[3.0][..]), ("blobs", &[1.0, 2.0]), ("soft", &[3.0])]);
    assert_error(weights::decode(&fs::read(path).unwrap(), "bytes"), &["/data/blobs/1", "opened by its name"]);
    assert_refused(|| weights::read(&sample("hdf5/cycle.caffemodel.h5")), &["/data/layer/back", "cycle"]);
}

#[test]
fn mutated_groups_are_refused_or_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for name in ["symbol_table.h5", "dense.h5"] {
        fuzz(&fs::read(sample("hdf5").join(name)).unwrap(), 1000, |bytes| {
            fs::write(&file, bytes).unwrap();
            values(file.path(), "chain").is_ok()
        });
    }
}

/// Adds `count` rows of `widths` values, which go on counting from those of `expected`.
fn append(file: &mut Appender, count: usize, widths: [usize; 2], expected: &mut [Vec<f32>; 2]) -> Result<()> {
    let added = [0, 1].map(|index| {
        let numbers = (expected[index].len()..).take(count * widths[index]);
        numbers.map(|number| (2 * number + index) as f32).collect::<Vec<_>>()
    });
    let shapes = widths.map(|width| [count, width]);
    file.append([0, 1].map(|index| Rows { shape: &shapes[index], values: &added[index] }))?;
    expected.iter_mut().zip(added).for_each(|(all, added)| all.extend(added));
    Ok(())
}

const NAMES: [&str; 2] = ["data", "label"];

fn both(path: &Path) -> [Vec<f32>; 2] {
    NAMES.map(|name| values(path, name).unwrap())
}

#[test]
fn a_growing_file_is_whole_after_every_addition() {
    for seed in 0..12 {
        let (folder, mut dice) = (tempfile::tempdir().unwrap(), Dice(seed));
        let path = folder.path().join("out.h5");
        let widths = [0; 2].map(|_| [0, 1, 3, 500][dice.below(4)]);
        let (mut file, mut expected) = (Appender::new(&path, NAMES).unwrap(), Default::default());
        let mut early_reader = None;
        for _ in 0..12 {
            append(&mut file, dice.below(5), widths, &mut expected).unwrap();
            assert_eq!(both(&path), expected, "seed {seed}");
            let open = || NAMES.map(|name| Reader::open(&path).unwrap().root().required_dataset(name).unwrap());
            // Not every file system of Windows lets an open file be replaced.
            if cfg!(unix)
                && let Some((datasets, seen)) = early_reader.replace((open(), expected.clone()))
            {
                assert_eq!(datasets.map(|dataset| dataset.read().unwrap()), seen, "an open reader was disturbed");
            }
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn growing_a_file_costs_linear_work_and_no_memory() {
    let bytes_written = || -> usize {
        let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
        counters.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap()
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.h5");
    let (mut file, rows) = (Appender::new(&path, NAMES).unwrap(), Rows { shape: &[4, 1000], values: &[1.0; 4000] });
    let (before, total) = (bytes_written(), 200 * 2 * size_of_val(rows.values));
    let ((), largest) =
        crate::support::with_largest_allocation(|| (0..200).for_each(|_| file.append([rows; 2]).unwrap()));
    let written = bytes_written() - before;
    assert!((total..3 * total).contains(&written), "{written} bytes were written to store {total}");
    assert!(largest <= 1 << 16, "allocated {largest} bytes at once");
    assert!(fs::metadata(&path).unwrap().len() < 2 * total as u64);
}

#[test]
#[cfg(unix)]
fn a_growing_file_survives_its_removal_and_reports_a_second_writer() {
    let folder = tempfile::tempdir().unwrap();
    let (inner, mut expected) = (folder.path().join("inner"), Default::default());
    let path = inner.join("out.h5");
    fs::create_dir(&inner).unwrap();
    let mut file = Appender::new(&path, NAMES).unwrap();
    append(&mut file, 2, [3, 1], &mut expected).unwrap();
    fs::remove_dir_all(&inner).unwrap();
    assert_error(append(&mut file, 2, [3, 1], &mut expected), &["out.h5", "(os error "]);
    fs::create_dir(&inner).unwrap();
    append(&mut file, 1, [3, 1], &mut expected).unwrap();
    assert_eq!((expected[1].len(), &expected), (3, &both(&path)));

    let mut others = Default::default();
    append(&mut Appender::new(&path, NAMES).unwrap(), 1, [2, 2], &mut others).unwrap();
    assert_error(append(&mut file, 1, [3, 1], &mut expected), &["out.h5", "another writer"]);
    assert_eq!(both(&path), others);
}
