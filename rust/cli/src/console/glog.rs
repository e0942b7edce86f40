//! Log records as glog prints them, `I0210 13:39:22.381027 25210 solver.rs:204] ...`, which Caffe's scripts parse.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use ferrocaffe_engine::{Result, error};
use jiff::Zoned;
use log::{Level, LevelFilter, Log, Metadata, Record};
use once_cell::sync::Lazy;
use parking_lot::Mutex;

use crate::flags::{Arguments, Flag, whole_number};

const LOG_DIR: Flag = Flag::new("log_dir", "FOLDER", "", "Also write the log to a new file in this folder.");
const MIN_LEVEL: Flag = Flag::new("minloglevel", "N", "", "1 shows only warnings and errors, 2 only errors.");
const VERBOSITY: Flag = Flag::new("v", "N", "", "1 adds debugging lines.");

/// Those without help are accepted for the sake of existing scripts: the log always goes to standard error.
pub const FLAGS: &[Flag] = &[
    LOG_DIR,
    MIN_LEVEL,
    VERBOSITY,
    Flag::switch("logtostderr", ""),
    Flag::switch("alsologtostderr", ""),
    Flag::switch("colorlogtostderr", ""),
    Flag::new("stderrthreshold", "N", "", ""),
    Flag::new("logbufsecs", "N", "", ""),
    Flag::new("logbuflevel", "N", "", ""),
];

struct Glog {
    file: Mutex<Option<File>>,
}

static LOGGER: Glog = Glog { file: Mutex::new(None) };

/// Applies the logging flags, or their `GLOG_` variables. A program that has its own logger keeps it.
pub fn start_logging(arguments: &Arguments) -> Result<()> {
    static IS_INSTALLED: Lazy<bool> = Lazy::new(|| log::set_logger(&LOGGER).is_ok());
    let setting = |flag: &Flag| {
        let from_environment = || std::env::var(format!("GLOG_{}", flag.name)).ok().filter(|value| !value.is_empty());
        arguments.optional(flag).map(String::from).or_else(from_environment)
    };
    let number = |flag: &Flag| setting(flag).map_or(Ok(0), |value| whole_number(&value, &format!("-{}", flag.name)));
    let level = match (number(&MIN_LEVEL)?, number(&VERBOSITY)?) {
        (..=0, 2..) => LevelFilter::Trace,
        (..=0, 1) => LevelFilter::Debug,
        (..=0, _) => LevelFilter::Info,
        (1, _) => LevelFilter::Warn,
        _ => LevelFilter::Error,
    };
    if *IS_INSTALLED {
        log::set_max_level(level);
        *LOGGER.file.lock() = setting(&LOG_DIR).map(|folder| create_log_file(Path::new(&folder))).transpose()?;
    }
    Ok(())
}

/// Gives another front end the commands' log. The `GLOG_` variables apply, but `min_level` wins.
pub fn log_to_stderr(min_level: Option<i32>) -> Result<()> {
    let words = Vec::from_iter(min_level.map(|level| format!("-{}={level}", MIN_LEVEL.name)));
    start_logging(&Arguments::parse(&words, &[&MIN_LEVEL])?)
}

fn create_log_file(folder: &Path) -> Result<File> {
    let name = format!("ferrocaffe.log.INFO.{}.{}", Zoned::now().strftime("%Y%m%d-%H%M%S"), std::process::id());
    let file = File::options().append(true).create(true).open(folder.join(&name));
    let file = file.map_err(|cause| error!(File, "cannot write a log in {}: {cause}", folder.display()))?;
    // The link to the latest log is a convenience that Windows and some file systems cannot offer.
    #[cfg(unix)]
    {
        let link = folder.join("ferrocaffe.INFO");
        if link.is_symlink() {
            let _ = std::fs::remove_file(&link);
        }
        let _ = std::os::unix::fs::symlink(name, link);
    }
    Ok(file)
}

impl Log for Glog {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let severity = match record.level() {
            Level::Error => 'E',
            Level::Warn => 'W',
            _ => 'I',
        };
        let time = Zoned::now().strftime("%m%d %H:%M:%S%.6f");
        let file = record.file().and_then(|path| path.rsplit(['/', '\\']).next()).unwrap_or("ferrocaffe");
        let (process, line) = (std::process::id(), record.line().unwrap_or(0));
        let text = format!("{severity}{time} {process:5} {file}:{line}] {}", record.args());
        super::print_line(&text);
        if let Some(file) = &mut *self.file.lock() {
            let _ = file.write_all(format!("{text}\n").as_bytes());
        }
    }

    fn flush(&self) {}
}
