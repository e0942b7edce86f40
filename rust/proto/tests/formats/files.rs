use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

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
fn an_oversized_file_of_another_kind_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (head, kind) in [(&b"\x08\x08\x3a\xff\xff\xff\x7f"[..], "ONNX"), (b"\x40\0\0\0\0\0\0\0{\"", "safetensors")] {
        fs::write(&file, head).unwrap();
        file.as_file().set_len(limits::MAX_BINARY_BYTES + 1).unwrap();
        assert_refused(|| files::read_net(file.path()), &[kind]);
        assert_refused(|| weights::read(file.path()), &[kind]);
    }
}

#[test]
fn io_errors_name_path_and_cause() {
    let directory = tempfile::tempdir().unwrap();
    const ABSENT: &str = if cfg!(windows) { "os error 3" } else { "No such file" };
    let missing = directory.path().join("absent/file");
    assert_error(files::read_net(&missing), &["absent/file", ABSENT]);
    assert_error(files::read_bytes(directory.path()), &["directory"]);
    assert_error(files::read_bytes(Path::new("C:\temp")), &["C:\\temp", "backslash"]);
    assert_error(files::check_writable(&missing), &["absent/file", ABSENT]);
    assert_error(files::check_writable(directory.path()), &["directory"]);
    #[cfg(unix)]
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

/// Windows replaces a file only once it is closed, unless its reader allows more.
#[test]
fn a_file_that_another_program_is_reading_is_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("file");
    fs::write(&path, b"old").unwrap();
    let mut options = File::options();
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 1);
    let reader = options.read(true).open(&path).unwrap();
    let write = |out: &mut dyn io::Write| {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(100));
            drop(reader);
        });
        out.write_all(b"new")
    };
    files::write_atomically_with(&path, write).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new");
}

#[test]
fn a_device_is_written_to_but_not_read() {
    let device = Path::new(if cfg!(windows) { "NUL" } else { "/dev/null" });
    files::write_atomically(device, b"nothing").unwrap();
    assert_error(files::read_bytes(device), &["is a device"]);
}

#[test]
fn only_abandoned_drafts_are_removed() {
    let (first, second) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let names = |folder: &Path| {
        let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<String> = names.collect();
        names.sort();
        names
    };
    let place = |name: &str, hours: u64| {
        let file = File::create(second.path().join(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(3600 * hours)).unwrap();
        file
    };
    place(".ferrocaffe-elsewhere-dead.tmp", 1);
    place(".ferrocaffe-elsewhere-recent.tmp", 0);
    place("other.tmp", 1);
    let stalled = place(".ferrocaffe-elsewhere-stalled.tmp", 1);
    stalled.lock().unwrap();
    let write = |_: &mut dyn io::Write| {
        // The live draft gets a name in a folder that has not been searched yet, and so does a dead copy of it.
        let live = names(first.path()).remove(0);
        fs::hard_link(first.path().join(&live), second.path().join(&live))?;
        place(&live.replace(".tmp", "0.tmp"), 0);
        files::check_writable(&second.path().join("file")).unwrap();
        assert!(fs::remove_file(second.path().join(&live)).is_ok(), "the live draft was removed");
        Ok(())
    };
    files::write_atomically_with(&first.path().join("file"), write).unwrap();
    let kept = [".ferrocaffe-elsewhere-recent.tmp", ".ferrocaffe-elsewhere-stalled.tmp", "other.tmp"];
    assert_eq!(names(second.path()), kept);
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
