//! A scratch folder, and programs that run in it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use ferrocaffe_data::db::Cursor;
use ferrocaffe_proto::schema::Datum;
use ferrocaffe_proto::weights;
use ferrocaffe_tests::{environment, relative_error};
use prost::Message;
use tempfile::TempDir;

/// How long to wait for something that should take seconds.
pub const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Ours,
    RealCaffe,
}

pub struct Project(TempDir);

/// What a program printed, on both streams.
pub struct Log(pub String);

impl Project {
    pub fn new() -> Project {
        Project(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The names in the folder that contain `part`, sorted.
    pub fn names_with(&self, part: &str) -> Vec<String> {
        let names = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| name.contains(part)).collect();
        names.sort();
        names
    }

    /// `line` is a command and its arguments, separated by spaces.
    pub fn command(&self, program: Program, line: &str) -> Command {
        let mut words: Vec<&str> = line.split_whitespace().collect();
        let mut command = Command::new(match program {
            Program::Ours => our_binary(),
            Program::RealCaffe => {
                let name = if ferrocaffe_cli::is_tool(words[0]) { words.remove(0) } else { "caffe" };
                environment::real_caffe().unwrap().join("bin").join(name)
            }
        });
        command.args(words).current_dir(&self.0).stdin(Stdio::null()).env("GLOG_logtostderr", "1");
        command.env_remove("FERROCAFFE_CPU_FALLBACK").env_remove("GLOG_minloglevel").env_remove("GLOG_log_dir");
        command
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn run(&self, program: Program, line: &str) -> Log {
        finish(self.command(program, line), 0)
    }

    #[track_caller]
    pub fn succeed(&self, line: &str) -> Log {
        self.run(Program::Ours, line)
    }

    /// Runs a command that must end with status 1 and a message that names `facts`.
    #[track_caller]
    pub fn fail(&self, line: &str, facts: &[&str]) {
        let log = finish(self.command(Program::Ours, line), 1);
        log.assert_names(facts);
        assert!(!log.0.contains("panicked"), "{}", log.0);
    }

    /// What a command that ends with this status prints as JSON.
    #[track_caller]
    pub fn json(&self, line: &str, status: i32) -> serde_json::Value {
        let output = self.command(Program::Ours, line).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    pub fn records(&self, database: &str) -> Vec<(String, Datum)> {
        let mut cursor = Cursor::open(&self.path(database)).unwrap();
        let records = std::iter::from_fn(|| cursor.next_record().unwrap());
        records
            .map(|record| (String::from_utf8(record.key).unwrap(), Datum::decode(&record.value[..]).unwrap()))
            .collect()
    }

    /// All the values of a weights file, by layer name.
    pub fn weights(&self, name: &str) -> Vec<f32> {
        let mut layers = weights::read(&self.path(name)).unwrap();
        layers.sort_by(|left, right| left.name.cmp(&right.name));
        layers.into_iter().flat_map(|layer| layer.blobs).flatten().flat_map(|blob| blob.data).collect()
    }
}

#[track_caller]
pub fn finish(mut command: Command, status: i32) -> Log {
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(status), "{command:?} printed:\n{log}");
    Log(log)
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f64) {
    assert!(!expected.is_empty() && actual.len() == expected.len(), "{} values for {}", actual.len(), expected.len());
    let error = relative_error(actual, expected, 1e-6);
    assert!(error <= tolerance, "the relative error is {error}");
}

impl Log {
    #[track_caller]
    pub fn assert_names(&self, facts: &[&str]) {
        for fact in facts {
            assert!(self.0.contains(fact), "{fact:?} is missing from:\n{}", self.0);
        }
    }

    /// The number after each occurrence of `label`.
    pub fn numbers(&self, label: &str) -> Vec<f32> {
        self.0.split(label).skip(1).map(|rest| rest.split_whitespace().next().unwrap().parse().unwrap()).collect()
    }
}

/// A program that is still running. It is killed if the test ends first.
pub struct Running {
    child: Child,
    lines: Receiver<String>,
    log: String,
}

impl Running {
    pub fn start(mut command: Command) -> Running {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (stream, (sender, lines)) = (BufReader::new(child.stderr.take().unwrap()), channel());
        std::thread::spawn(move || stream.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Running { child, lines, log: String::new() }
    }

    /// Reads the log up to the next line that contains `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        let deadline = Instant::now() + PATIENCE;
        while let Some(line) = self.next_line(deadline) {
            if line.contains(text) {
                return;
            }
        }
        panic!("{text:?} never came in:\n{}", self.log);
    }

    fn next_line(&mut self, deadline: Instant) -> Option<String> {
        let line = self.lines.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()?;
        self.log.extend([&line, "\n"]);
        Some(line)
    }

    #[cfg(unix)]
    pub fn signal(&self, signal: i32) {
        // SAFETY: a plain system call. The child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    /// Waits for a successful end.
    #[track_caller]
    pub fn finish(mut self) -> Log {
        let deadline = Instant::now() + PATIENCE;
        while self.next_line(deadline).is_some() {}
        assert!(Instant::now() < deadline && self.child.wait().unwrap().success(), "{}", self.log);
        Log(std::mem::take(&mut self.log))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Makes a folder appear under a second name. On Windows a link needs a privilege, so that gets a copy.
pub fn link_folder(folder: PathBuf, name: PathBuf) -> std::io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(folder, name);
    #[cfg(windows)]
    return environment::copy_contents(&folder, &name);
}

/// The binary under test. `FERROCAFFE_BIN` names it on a host with no checkout.
pub fn our_binary() -> PathBuf {
    std::env::var_os("FERROCAFFE_BIN").unwrap_or_else(|| env!("CARGO_BIN_EXE_ferrocaffe").into()).into()
}
