//! The folders and programs around the tests. All paths are absolute, since some tests change the working folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, io};

use parking_lot::Mutex;

use crate::Outcome;

static START: LazyLock<PathBuf> = LazyLock::new(|| env::current_dir().unwrap_or_default());

/// Under Wine the path from Cargo lacks its drive.
fn package() -> PathBuf {
    START.join(env!("CARGO_MANIFEST_DIR"))
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(|value| START.join(value))
}

/// The folder with `conformance` and `inputs`.
pub fn data() -> PathBuf {
    path_in("FERROCAFFE_TEST_DATA").unwrap_or_else(|| package().join("data"))
}

/// The folder with the benchmarks' nets. A bundle has it in the same place as the checkout.
pub fn bench_nets() -> PathBuf {
    data().join("../../bench/nets")
}

/// The top of the checkout, unless the tests have left it in a bundle.
pub fn checkout() -> Result<PathBuf, String> {
    let checkout = package().join("..");
    Some(checkout).filter(|top| top.join("kernels").is_dir()).ok_or_else(|| "there is no checkout".to_owned())
}

/// The folder with `models` and `pretrained`, or why there is none.
pub fn shared() -> Result<PathBuf, String> {
    // Cargo starts tests in their package, but the user means a path from the top of the checkout.
    let checkout = package().join("..");
    let given = env::var_os("FERROCAFFE_SHARED").filter(|value| !value.is_empty()).unwrap_or("../shared".into());
    let found = [checkout.join(&given), START.join(&given)].into_iter().find(|path| path.join("models").is_dir());
    found.ok_or_else(|| format!("no shared folder at {}", given.display()))
}

/// The installation prefix of BVLC Caffe, or why there is none.
pub fn real_caffe() -> Result<PathBuf, String> {
    path_in("FERROCAFFE_REAL_CAFFE").ok_or_else(|| "FERROCAFFE_REAL_CAFFE is not set".to_owned())
}

/// A Python that has `onnx` and `onnxruntime`, or why there is none.
pub fn onnx_python() -> Result<PathBuf, String> {
    path_in("FERROCAFFE_ONNX_PYTHON").ok_or_else(|| "FERROCAFFE_ONNX_PYTHON is not set".to_owned())
}

/// The folder with the two files of the open_nsfw model, or why there is none.
pub fn open_nsfw() -> Result<PathBuf, String> {
    path_in("FERROCAFFE_OPEN_NSFW").ok_or_else(|| "FERROCAFFE_OPEN_NSFW is not set".to_owned())
}

/// A command line that starts a program with mounts of its own, which no other process sees; or why that is of no use.
pub fn private_mounts() -> Result<[&'static str; 3], String> {
    let line = ["unshare", "--map-root-user", "--mount"];
    let trial = Command::new(line[0]).args(&line[1..]).args(["mount", "-t", "tmpfs", "none", "/proc"]).output();
    match trial {
        _ if !std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1) => {
            Err("there is one core".into())
        }
        Ok(output) if output.status.success() => Ok(line),
        _ => Err("this host gives a process no mounts of its own".to_owned()),
    }
}

/// Runs a test in a child of its own, with these variables, for the sake of what is counted or set for a whole process.
pub fn alone(name: &str, variables: &[(&str, &str)], test: impl FnOnce() -> Outcome) -> Outcome {
    const ALONE: &str = "FERROCAFFE_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        return test();
    }
    let mut child = Command::new(env::current_exe()?);
    let output = child.args(["--exact", name]).env(ALONE, "1").envs(variables.iter().copied()).output()?;
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains(" 1 passed"), "{report}");
    Ok(())
}

/// Runs a test in a scratch copy of a folder, as the working folder. Such tests take turns.
pub fn in_copy_of(folder: &Path, test: impl FnOnce() -> Outcome) -> Outcome {
    static TURN: Mutex<()> = Mutex::new(());
    let scratch = tempfile::tempdir()?;
    copy_contents(folder, scratch.path())?;
    let _turn = TURN.lock();
    let _back = ReturnTo(&START);
    env::set_current_dir(scratch.path())?;
    test()
}

struct ReturnTo(&'static Path);

impl Drop for ReturnTo {
    fn drop(&mut self) {
        let _ = env::set_current_dir(self.0);
    }
}

pub fn copy_contents(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_contents(&entry.path(), &target)?;
        } else {
            fs::write(target, fs::read(entry.path())?)?;
        }
    }
    Ok(())
}
