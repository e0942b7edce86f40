//! Databases that several programs or users share.

use std::fs;
#[cfg(unix)]
use std::os::unix::fs::PermissionsExt;
#[cfg(unix)]
use std::os::unix::process::CommandExt;
use std::process::Command;

use ferrocaffe_data::db::{Backend, Cursor, Record, Writer};
use ferrocaffe_tests::environment;

use crate::project::{Program, Project, Running, finish};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    #[cfg(unix)]
    new_databases_follow_the_umask
];
pub const TESTS_WITH_CAFFE: Tests = tests![
    caffes_lmdb_library_spares_what_a_cursor_reads,
    #[cfg(unix)]
    an_lmdb_is_added_to_while_either_program_trains
];

#[cfg(unix)]
fn new_databases_follow_the_umask() {
    let project = Project::new();
    project.write_idx(10);
    for (backend, umask) in [("lmdb", 0o022), ("lmdb", 0o002), ("lmdb", 0o077), ("leveldb", 0o002)] {
        let line = format!("convert_mnist_data -backend {backend} images.idx labels.idx db");
        let mut command = project.command(Program::Ours, &line);
        // SAFETY: a plain system call, which may follow a fork.
        unsafe {
            command.pre_exec(move || {
                libc::umask(umask);
                Ok(())
            })
        };
        finish(command, 0);
        let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!(mode(project.path("db")), 0o777 & !umask);
        for file in project.path("db").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            assert_eq!(mode(file.clone()), 0o666 & !umask, "{}", file.display());
        }
        fs::remove_dir_all(project.path("db")).unwrap();
    }
}

fn rest(cursor: &mut Cursor) -> Vec<Record> {
    std::iter::from_fn(|| cursor.next_record().unwrap()).collect()
}

/// Runs one of LMDB's own programs.
fn lmdb_tool(project: &Project, name: &str, arguments: &[&str]) {
    let mut command = Command::new(environment::real_caffe().unwrap().join("bin").join(name));
    command.args(arguments).current_dir(project.path(""));
    finish(command, 0);
}

fn caffes_lmdb_library_spares_what_a_cursor_reads() {
    for program in [Program::Ours, Program::RealCaffe] {
        let project = Project::with_net(program);
        let mut cursor = Cursor::open(&project.path("digits")).unwrap();
        let original = rest(&mut cursor);
        for version in 0..6 {
            // It takes a slot of its own, and clears those that are abandoned.
            lmdb_tool(&project, "mdb_stat", &["-f", "-rr", "digits"]);
            let lines = (0..150).step_by(3).map(|key| format!("{key:08}\nversion {version}\n"));
            project.write("records.txt", lines.collect::<String>());
            lmdb_tool(&project, "mdb_load", &["-T", "-f", "records.txt", "digits"]);
            cursor.rewind().unwrap();
            assert!(rest(&mut cursor) == original);
        }
        assert_eq!(rest(&mut Cursor::open(&project.path("digits")).unwrap())[0].value, b"version 5");
    }
}

/// The new records are no Datums, so a net that read one would fail.
#[cfg(unix)]
fn an_lmdb_is_added_to_while_either_program_trains() {
    for program in [Program::Ours, Program::RealCaffe] {
        let project = Project::with_net(program);
        project.write_solver("max_iter: 100000000 solver_mode: CPU");
        let mut training = Running::start(project.command(program, "train -solver solver.prototxt"));
        training.wait_for("Iteration 10 ");
        let mut writer = Writer::append(&project.path("digits"), Backend::Lmdb).unwrap();
        for key in 0..100 {
            writer.commit(&[Record { key: format!("{key:08}+").into(), value: vec![0xff; 700] }]).unwrap();
        }
        training.signal(libc::SIGHUP);
        training.wait_for("Snapshotting solver state");
        (0..5).for_each(|_| training.wait_for("Train net output"));
    }
}
