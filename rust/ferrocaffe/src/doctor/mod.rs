//! Finds out whether this host runs nets correctly, and if not, why.
//!
//! The caller's process loads no GPU library and runs no kernel. A child does, the *probe*, and reports each step
//! before it takes it, so that even a crash or a hang has a name.

mod cases;
mod decoder;
mod host;
pub mod probe;
mod report;
pub mod self_test;
mod supervisor;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use host::{cache_usage, clear_cache};
use parking_lot::Mutex;
pub use report::{Finding, Report, Status};

#[derive(Clone, Debug)]
pub struct Options {
    /// A host with no GPU is not healthy.
    pub require_gpu: bool,
    /// Larger sizes, and every algorithm for convolutions and matrix products.
    pub full: bool,
    pub seeds: RangeInclusive<u64>,
    /// How long one step of the probe may take.
    pub time_limit: Duration,
}

/// How to start another process with this build's commands.
#[derive(Clone, Debug)]
pub struct Launcher {
    pub program: PathBuf,
    /// Those before the command's name.
    pub arguments: Vec<String>,
    /// In a JVM, where the native library was loaded from.
    pub native_library: Option<String>,
}

static LAUNCHER: Mutex<Option<Launcher>> = Mutex::new(None);

impl Launcher {
    /// Makes it the one that the `doctor` command uses. A library cannot know what program it is part of.
    pub fn install(self) {
        *LAUNCHER.lock() = Some(self);
    }

    pub fn installed() -> Option<Self> {
        LAUNCHER.lock().clone()
    }
}

/// Examines the host. `show` gets each finding as soon as it is made.
pub fn examine(options: &Options, launcher: &Launcher, show: &mut dyn FnMut(&Finding)) -> Report {
    let mut findings = Vec::new();
    let mut add = |finding: Finding| {
        show(&finding);
        findings.push(finding);
    };
    launcher.native_library.iter().for_each(|origin| add(Finding::ok("JNI", origin)));
    host::findings().into_iter().for_each(&mut add);
    supervisor::run(options, launcher, &mut add);
    Report { seeds: options.seeds.clone(), findings }
}

/// `7`, or `1-100`, as `-seed` takes them.
fn describe_seeds(seeds: &RangeInclusive<u64>) -> String {
    let (first, last) = (seeds.start(), seeds.end());
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
