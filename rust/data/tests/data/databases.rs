use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe_data::Result;
use ferrocaffe_data::db::{Backend, Cursor, Record, Writer};
use tempfile::{TempDir, tempdir};

use crate::support::{Dice, assert_error, corpus, fuzz, sample};

const BACKENDS: [Backend; 2] = [Backend::Lmdb, Backend::Leveldb];

fn rest(cursor: &mut Cursor) -> Result<Vec<Record>> {
    std::iter::from_fn(|| cursor.next_record().transpose()).collect()
}

fn records(path: &Path) -> Result<Vec<Record>> {
    rest(&mut Cursor::open(path)?)
}

fn contents(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn copy_of(case: &str) -> TempDir {
    let copy = tempdir().unwrap();
    for (path, bytes) in contents(&corpus(case).join("db")) {
        fs::write(copy.path().join(path.file_name().unwrap()), bytes).unwrap();
    }
    copy
}

#[test]
fn reading_changes_nothing_and_cursors_are_independent() {
    for case in ["leveldb_log", "leveldb_snappy", "leveldb_table", "lmdb_many_pages", "lmdb_overflow_pages"] {
        let database = copy_of(case);
        let before = contents(database.path());
        let mut first = Cursor::open(database.path()).unwrap();
        first.next_record().unwrap();
        let all = records(database.path()).unwrap();
        assert!(all.len() > 1 && all.is_sorted_by_key(|record| &record.key), "{case}");
        assert_eq!(rest(&mut first).unwrap(), all[1..]);
        first.rewind().unwrap();
        assert_eq!(rest(&mut first).unwrap(), all);
        assert_eq!(contents(database.path()), before);
    }
}

#[test]
fn the_parts_of_an_lmdb_hold_each_record_once() {
    for (count, size) in [(0, 1), (1, 1), (300, 5000), (30_000, 100)] {
        let directory = tempdir().unwrap();
        let path = directory.path().join("db");
        let record = |index: u32| Record { key: format!("{index:08}").into(), value: vec![index as u8; size] };
        let all: Vec<Record> = (0..count).map(record).collect();
        Writer::create(&path, Backend::Lmdb).unwrap().commit(&all).unwrap();
        for parts in [1, 2, 7, 50] {
            let read = |part| rest(&mut Cursor::open_part(&path, part, parts.try_into().unwrap()).unwrap()).unwrap();
            let runs: Vec<Vec<Record>> = (0..parts).map(read).collect();
            assert_eq!(runs.concat(), all);
            assert!(count < 30_000 || runs.iter().all(|run| run.len() < all.len() * 3 / 2 / parts), "uneven parts");
        }
    }
}

/// LMDB 1.0 wrote it, through py-lmdb.
#[test]
fn the_format_of_lmdb_1_0_is_read_but_not_added_to() {
    let size = |index| if index % 100 == 7 { 5000 } else { 30 };
    let record = |index: u8| Record { key: format!("{index:08}").into(), value: vec![index; size(index)] };
    let (directory, bytes) = (tempdir().unwrap(), fs::read(sample("databases/lmdb_1_0/data.mdb")).unwrap());
    let path = directory.path().join("data.mdb");
    fs::write(&path, &bytes).unwrap();
    assert_eq!(records(directory.path()).unwrap(), Vec::from_iter((0..200).map(record)));
    assert_error(Writer::append(directory.path(), Backend::Lmdb), &["LMDB 1.0", "mdb_dump"]);
    fuzz(&bytes, 500, |bytes| fs::write(&path, bytes).is_ok() && records(&path).is_ok());
}

#[test]
fn random_records_come_back_in_order_with_their_last_values() {
    for backend in BACKENDS {
        let (directory, mut dice, mut expected) = (tempdir().unwrap(), Dice(1), BTreeMap::new());
        let path = directory.path().join("db");
        drop(Writer::create(&path, backend).unwrap());
        assert_eq!(records(&path).unwrap(), []);
        // Each opening of a LevelDB makes a table; together they fill several levels and outgrow LMDB's first map.
        for session in 0..7 {
            let mut writer = Writer::append(&path, backend).unwrap();
            let batch: Vec<Record> = (0..1000)
                .map(|_| {
                    let size = if dice.below(20) == 0 { dice.below(150_000) } else { dice.below(100) };
                    Record { key: dice.below(3000 + 3000 * session).to_string().into(), value: dice.bytes(size) }
                })
                .collect();
            batch.chunks(400).for_each(|part| writer.commit(part).unwrap());
            expected.extend(batch.into_iter().map(|record| (record.key, record.value)));
            let found = records(&path).unwrap();
            assert!(found.iter().map(|record| (&record.key, &record.value)).eq(&expected), "{backend:?} {session}");
        }
    }
}

#[test]
fn deleted_leveldb_records_stay_deleted() {
    let directory = tempdir().unwrap();
    let keys = || records(directory.path()).unwrap().into_iter().map(|record| record.key).collect::<Vec<_>>();
    let open = || {
        let options = rusty_leveldb::Options { reuse_logs: false, reuse_manifest: false, ..Default::default() };
        rusty_leveldb::DB::open(directory.path(), options).unwrap()
    };
    let mut database = open();
    [b"a", b"b", b"c"].iter().for_each(|key| database.put(*key, b"value").unwrap());
    database.flush().unwrap();
    drop(database);
    let mut database = open();
    database.delete(b"b").unwrap();
    database.flush().unwrap();
    drop(database);
    assert_eq!(keys(), [b"a", b"c"], "deleted in the log");
    drop(open());
    assert_eq!(keys(), [b"a", b"c"], "deleted in a table");
}

#[test]
fn misuse_is_named() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("db");
    assert_error(Cursor::open(&path), &["db", "os error 2"]);
    assert_error(Cursor::open(directory.path()), &["neither an LMDB"]);
    assert_error(Cursor::open(&sample("inputs/clean.caffemodel")), &["not an LMDB"]);
    let mut writer = Writer::create(&path, Backend::Lmdb).unwrap();
    assert_error(writer.commit(&[Record::default()]), &["1 to 511 bytes"]);
    assert_error(Writer::create(&path, Backend::Lmdb), &["db", "exists"]);
    assert_error(Writer::append(&path, Backend::Leveldb), &["LMDB, not LEVELDB"]);
}

#[test]
fn truncated_or_missing_files_are_errors_at_opening() {
    for (case, file) in [
        ("lmdb_many_pages", "data.mdb"),
        ("lmdb_overflow_pages", "data.mdb"),
        ("leveldb_snappy", "000004.log"),
        ("leveldb_snappy", "000005.ldb"),
        ("leveldb_snappy", "MANIFEST-000002"),
    ] {
        let database = copy_of(case);
        let path = database.path().join(file);
        let bytes = fs::read(&path).unwrap();
        for length in [10, bytes.len() * 2 / 3] {
            fs::write(&path, &bytes[..length]).unwrap();
            assert_error(Cursor::open(database.path()), &[file, "truncated"]);
        }
        fs::remove_file(&path).unwrap();
        assert!(Cursor::open(database.path()).is_err(), "{file}");
    }
}

#[test]
fn an_lmdb_that_shrinks_while_it_is_read_is_an_error() {
    let database = copy_of("lmdb_many_pages");
    let mut cursor = Cursor::open(database.path()).unwrap();
    fs::write(database.path().join("data.mdb"), b"").unwrap();
    assert_error(rest(&mut cursor), &["data.mdb", "truncated"]);
    assert_error(cursor.next_record(), &["earlier error"]);
}

#[test]
fn mutated_databases_are_refused_or_read() {
    for case in ["lmdb_many_pages", "lmdb_overflow_pages", "leveldb_snappy", "leveldb_table"] {
        let database = copy_of(case);
        for (path, original) in contents(database.path()).into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
            let rounds = if case.starts_with("lmdb") { 1500 } else { 150 };
            fuzz(&original, rounds, |bytes| fs::write(&path, bytes).is_ok() && records(database.path()).is_ok());
            fs::write(&path, original).unwrap();
        }
    }
}

/// Checksums stop nearly all mutations, so these are given valid ones in order to reach the parsers behind them.
#[test]
fn mutated_leveldb_records_with_valid_checksums_are_refused_or_read() {
    let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let database = copy_of("leveldb_table");
    let accepts = |name: &str, parts: &[&[u8]]| {
        fs::write(database.path().join(name), parts.concat()).unwrap();
        records(database.path()).is_ok()
    };
    let accepts_record = |name: &str, record: &[u8]| {
        let fragment = [&[1], record].concat();
        accepts(name, &[&checksum(&fragment), &(record.len() as u16).to_le_bytes(), &fragment])
    };
    let batch = b"\x09\0\0\0\0\0\0\0\x02\0\0\0\x01\x01k\x05value\x00\x01d";
    fuzz(batch, 500, |record| accepts_record("000006.log", record));
    assert!(accepts_record("000006.log", batch));

    // The table's first block, with its compression type, is what the checksum after it covers.
    let table = fs::read(database.path().join("000005.ldb")).unwrap();
    let end = (1..table.len() - 4).find(|&end| table[end..end + 4] == checksum(&table[..end])).unwrap();
    fuzz(&table[..end], 1000, |block| accepts("000005.ldb", &[block, &checksum(block), &table[end + 4..]]));
    assert!(accepts("000005.ldb", &[&table]));

    let key = b"\x09k\x01\0\0\0\0\0\0\0";
    let edit = [b"\x02\x06\x03\x07\x04\x09\x06\x01\x04\x07\x00\x05\xe5\x0b", &key[..], key].concat();
    fuzz(&edit, 500, |record| accepts_record("MANIFEST-000004", record));
}
