use std::fs::{self, File};
use std::io;
use std::path::Path;

use ferrocaffe_proto::{files, limits, snapshot, weights};

use crate::support::{assert_error, assert_refused};

#[test]
fn oversized_files_are_refused_unread() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("sparse");
    File::create(&path).unwrap().set_len(limits::MAX_TEXT_BYTES + 1).unwrap();
    assert_refused(|| files::read_net(&path), &["sparse", "limit of 268435456 bytes"]);
    File::create(&path).unwrap().set_len(limits::MAX_BINARY_BYTES + 1).unwrap();
    assert_refused(|| weights::read(&path), &["sparse", "limit of 2147483647 bytes"]);
    assert_refused(|| snapshot::read_state(&path), &["sparse", "limit"]);
}

#[test]
fn io_errors_name_path_and_cause() {
    let directory = tempfile::tempdir().unwrap();
    let missing = directory.path().join("absent/file");
    assert_error(files::read_net(&missing), &["absent/file", "No such file"]);
    assert_error(files::read_bytes(directory.path()), &["directory"]);
    assert_error(files::read_bytes(Path::new("C:\temp")), &["C:\\temp", "backslash"]);
    assert_error(files::check_writable(&missing), &["absent/file", "No such file"]);
    assert_error(files::check_writable(directory.path()), &["directory"]);
    assert_error(files::check_writable(&directory.path().join("x".repeat(300))), &["too long"]);
    files::check_writable(&directory.path().join("new")).unwrap();
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("file");
    files::write_atomically(&path, b"old").unwrap();
    let full_disk = |out: &mut dyn io::Write| out.write_all(&[0; 1 << 16]).and(Err(io::ErrorKind::StorageFull.into()));
    assert_error(files::write_atomically_with(&path, full_disk), &["file", "storage"]);
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn writing_through_a_link_keeps_the_link() {
    let directory = tempfile::tempdir().unwrap();
    let (file, link) = (directory.path().join("file"), directory.path().join("link"));
    fs::write(&file, b"old").unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    files::write_atomically(&link, b"new").unwrap();
    assert!(link.is_symlink());
    assert_eq!(fs::read(&file).unwrap(), b"new");
}

#[test]
fn the_snapshot_prefix_is_completed_from_the_solvers_name() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("fast.prototxt");
    let prefix = |text: String| {
        fs::write(&path, text).unwrap();
        files::read_solver(&path).unwrap().snapshot_prefix.unwrap()
    };
    assert_eq!(Path::new(&prefix(String::new())), directory.path().join("fast"));
    assert_eq!(Path::new(&prefix(format!("snapshot_prefix: {:?}", directory.path()))), directory.path().join("fast"));
    assert_eq!(prefix("snapshot_prefix: 'kept'".into()), "kept");
}
