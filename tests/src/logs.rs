//! What a thread logs, apart from what other tests log meanwhile.

use std::cell::RefCell;

use log::{Level, LevelFilter, Log, Metadata, Record};

thread_local! {
    static LINES: RefCell<Option<Vec<(Level, String)>>> = const { RefCell::new(None) };
}

struct Recorder;

impl Log for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        LINES.with_borrow_mut(|lines| {
            lines.iter_mut().for_each(|lines| lines.push((record.level(), record.args().to_string())))
        });
    }

    fn flush(&self) {}
}

/// Runs some work, and also returns the lines of one level that it logged on this thread. The process has one
/// level, so a test that asks for more than `Info` must run alone.
pub fn capture<T>(level: Level, work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let _ = log::set_logger(&Recorder);
    log::set_max_level(level.to_level_filter().max(LevelFilter::Info));
    LINES.set(Some(Vec::new()));
    let result = work();
    let lines = LINES.take().unwrap_or_default().into_iter();
    (result, lines.filter(|(at, _)| *at == level).map(|(_, line)| line).collect())
}
