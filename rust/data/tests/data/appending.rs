//! Databases that are added to while they are read.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread;

use ferrocaffe_data::db::{Backend, Cursor, Record, Writer};
use lmdb::{Environment, EnvironmentFlags, Transaction, WriteFlags};
use tempfile::{TempDir, tempdir};

use crate::support::{Dice, assert_error};

/// Those whose writers spare what a reader needs.
const SHARED: &[Backend] =
    if cfg!(target_os = "linux") { &[Backend::Lmdb, Backend::Leveldb] } else { &[Backend::Leveldb] };

/// Some values need overflow pages.
fn record(key: usize, version: u8) -> Record {
    Record { key: format!("{key:08}").into(), value: vec![version; if key.is_multiple_of(7) { 5000 } else { 300 }] }
}

/// A database of 300 records, with room between their keys.
fn database(backend: Backend) -> (TempDir, PathBuf, Vec<Record>) {
    let folder = tempdir().unwrap();
    let (path, records) = (folder.path().join("db"), Vec::from_iter((0..300).map(|index| record(10 * index, 0))));
    Writer::create(&path, backend).unwrap().commit(&records).unwrap();
    (folder, path, records)
}

/// One pass, with an interruption before every 25th record.
fn pass(cursor: &mut Cursor, mut interruption: impl FnMut()) -> Vec<Record> {
    cursor.rewind().unwrap();
    let next = |index: usize| {
        if index.is_multiple_of(25) {
            interruption();
        }
        cursor.next_record().unwrap()
    };
    (0..).map_while(next).collect()
}

fn records(path: &Path) -> Vec<Record> {
    pass(&mut Cursor::open(path).unwrap(), || {})
}

#[test]
fn a_cursor_keeps_its_state_whatever_is_written() {
    for &backend in SHARED {
        let (_folder, path, original) = database(backend);
        // This moves a LevelDB's log into a table.
        drop(Writer::append(&path, backend).unwrap());
        let (mut cursor, mut dice) = (Cursor::open(&path).unwrap(), Dice(1));
        let mut expected: BTreeMap<_, _> = original.iter().map(|record| (record.key.clone(), record.clone())).collect();
        for version in 1..=2 {
            let write = || {
                let batch: Vec<Record> = (0..30).map(|_| record(dice.below(4000), version)).collect();
                Writer::append(&path, backend).unwrap().commit(&batch).unwrap();
                expected.extend(batch.into_iter().map(|record| (record.key.clone(), record)));
            };
            assert!(pass(&mut cursor, write) == original, "{backend:?}");
        }
        assert!(records(&path).iter().eq(expected.values()), "{backend:?}");
    }
}

/// Each commit adds ten records, spread over all the keys.
#[test]
fn cursors_that_open_beside_a_busy_writer_see_whole_commits() {
    for &backend in SHARED {
        let (_folder, path, original) = database(backend);
        let commit = |index: usize| (0..10).map(move |part| record(300 * part + index / 9 * 10 + index % 9 + 1, 1));
        let write = || {
            for session in 0..15 {
                let mut writer = Writer::append(&path, backend).unwrap();
                (10 * session..10 * session + 10)
                    .for_each(|index| writer.commit(&Vec::from_iter(commit(index))).unwrap());
            }
        };
        thread::scope(|scope| {
            let writer = scope.spawn(write);
            while !writer.is_finished() {
                let found = records(&path);
                let added = (0..(found.len() - original.len()) / 10).flat_map(commit);
                let mut expected: Vec<Record> = original.iter().cloned().chain(added).collect();
                expected.sort_by(|left, right| left.key.cmp(&right.key));
                assert!(found == expected, "{backend:?}");
            }
        });
    }
}

/// With this flag a writer heeds no reader, as if that could not write to the lock file.
fn commit_heedlessly(path: &Path, records: impl Iterator<Item = Record>) {
    let flags = EnvironmentFlags::NO_LOCK | EnvironmentFlags::NO_SYNC;
    let environment = Environment::new().set_flags(flags).set_map_size(1 << 26).open(path).unwrap();
    let database = environment.open_db(None).unwrap();
    for record in records {
        let mut transaction = environment.begin_rw_txn().unwrap();
        transaction.put(database, &record.key, &record.value, WriteFlags::empty()).unwrap();
        transaction.commit().unwrap();
    }
}

#[test]
fn a_cursor_that_no_writer_heeds_leaves_out_what_is_appended() {
    for (has_lock_file, parts) in [(true, 1), (false, 1), (false, 3)] {
        let (_folder, path, original) = database(Backend::Lmdb);
        if !has_lock_file {
            fs::remove_file(path.join("lock.mdb")).unwrap();
        }
        let open = |part| Cursor::open_part(&path, part, parts.try_into().unwrap()).unwrap();
        let (mut cursors, mut keys) = (Vec::from_iter((0..parts).map(open)), 5000..);
        for _ in 0..2 {
            let mut write = || commit_heedlessly(&path, keys.by_ref().take(5).map(|key| record(key, 1)));
            let found: Vec<Record> = cursors.iter_mut().flat_map(|cursor| pass(cursor, &mut write)).collect();
            assert!(found == original, "{has_lock_file}, {parts}");
        }
        assert_eq!(path.join("lock.mdb").exists(), has_lock_file);
    }
}

#[test]
fn a_cursor_that_no_writer_heeds_never_mixes_two_states() {
    let (inserted, replaced) = ([11, 2981, 2982], [10, 2980, 2970]);
    for (keys, passes_before) in [(inserted, 0), (inserted, 1), (replaced, 0), (replaced, 1)] {
        let (_folder, path, original) = database(Backend::Lmdb);
        let mut cursor = Cursor::open(&path).unwrap();
        (0..passes_before).for_each(|_| assert!(pass(&mut cursor, || {}) == original));
        cursor.rewind().unwrap();
        (0..100).for_each(|index| assert!(cursor.next_record().unwrap().as_ref() == original.get(index)));
        commit_heedlessly(&path, keys.into_iter().map(|key| record(key, 1)));
        let rest: Result<Vec<Record>, _> = std::iter::from_fn(|| cursor.next_record().transpose()).collect();
        assert_error(rest.map(drop), &["a writer has changed the records", "lock.mdb"]);
        assert!(pass(&mut cursor, || {}) == records(&path));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn any_number_of_cursors_leave_room_for_other_readers_and_free_their_pages() {
    let (_folder, path, original) = database(Backend::Lmdb);
    let mut writer = Writer::append(&path, Backend::Lmdb).unwrap();
    let mut growth = || {
        let size = || fs::metadata(path.join("data.mdb")).unwrap().len();
        let before = size();
        (1..=20).for_each(|version| writer.commit(&[record(10, version)]).unwrap());
        size() - before
    };
    let mut cursors: Vec<Cursor> = (0..150).map(|_| Cursor::open(&path).unwrap()).collect();
    Environment::new().set_flags(EnvironmentFlags::READ_ONLY).open(&path).unwrap().begin_ro_txn().unwrap();
    let mut last = cursors.pop().unwrap();
    drop(cursors);
    assert!(growth() > 0 && pass(&mut last, || {}) == original);
    drop(last);
    assert_eq!(growth(), 0);
}

#[test]
fn a_lock_file_in_any_state_lets_the_database_be_read() {
    let (_folder, path, original) = database(Backend::Lmdb);
    let (lock, mut dice) = (path.join("lock.mdb"), Dice(3));
    let magic = fs::read(&lock).unwrap()[..4].to_vec();
    for content in [vec![], magic.clone(), [magic, dice.bytes(9000)].concat(), b"somebody's notes".to_vec()] {
        fs::write(&lock, content).unwrap();
        assert!(records(&path) == original);
    }
    assert_eq!(fs::read(&lock).unwrap(), b"somebody's notes");
}

#[test]
fn a_leveldb_of_more_tables_than_are_kept_open_is_read_while_they_are_merged() {
    let folder = tempdir().unwrap();
    let options = rusty_leveldb::Options { write_buffer_size: 8000, max_file_size: 4000, ..Default::default() };
    let mut writer =
        rusty_leveldb::DB::open(folder.path(), rusty_leveldb::Options { compressor: 0, ..options }).unwrap();
    let mut write = |records: &[Record]| {
        records.iter().for_each(|record| writer.put(&record.key, &record.value).unwrap());
        writer.flush().and_then(|()| writer.compact_range(b"0", b"9")).unwrap();
    };
    let original: Vec<Record> = (0..600).map(|index| record(10 * index, 0)).collect();
    write(&original);
    assert!(fs::read_dir(folder.path()).unwrap().count() > 50);
    let (mut cursor, mut dice) = (Cursor::open(folder.path()).unwrap(), Dice(4));
    let add = || write(&Vec::from_iter((0..40).map(|_| record(10 * dice.below(700) + 1, 1))));
    assert!(pass(&mut cursor, add) == original);
    assert!(pass(&mut cursor, || {}) == original);
}

#[test]
fn an_unfinished_leveldb_record_is_damage_only_without_a_writer() {
    let (_folder, path, original) = database(Backend::Leveldb);
    let mut writer = Writer::append(&path, Backend::Leveldb).unwrap();
    writer.commit(&[record(1, 1)]).unwrap();
    let paths = fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path());
    let log = paths.filter(|path| path.extension().is_some_and(|extension| extension == "log")).max().unwrap();
    fs::File::options().write(true).open(log).unwrap().set_len(100).unwrap();
    assert!(records(&path) == original);
    assert_error(Writer::append(&path, Backend::Leveldb), &["locked by another writer"]);
    drop(writer);
    assert_error(Cursor::open(&path), &["cut short"]);
}
