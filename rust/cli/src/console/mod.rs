//! Standard error as the commands use it: glog's lines, and below them a progress bar if it is a terminal.

mod glog;
mod progress;

use std::io::{self, IsTerminal, Write};

use parking_lot::Mutex;

pub use glog::{FLAGS as LOG_FLAGS, log_to_stderr, start_logging};
pub use progress::Progress;

/// The bar that is on the screen now, or nothing.
static BAR: Mutex<String> = Mutex::new(String::new());

/// Clears the bar, and goes to the start of its line. Not every console of Windows knows the escape sequence for that.
fn erasure(bar: &str) -> String {
    if bar.is_empty() { String::new() } else { format!("\r{}\r", " ".repeat(bar.len())) }
}

/// Prints a line above the bar. A closed stream must not stop a training run, so failures are ignored.
pub fn print_line(line: &str) {
    let bar = BAR.lock();
    let _ = io::stderr().write_all(format!("{}{line}\n{bar}", erasure(&bar)).as_bytes());
}

/// Prints to standard output, which a pager may have closed. While there is a bar, the text must end its line.
pub fn print_output(text: &str) {
    let bar = BAR.lock();
    let shown = if !bar.is_empty() && io::stdout().is_terminal() { &bar[..] } else { "" };
    let _ = io::stderr().write_all(erasure(shown).as_bytes());
    let _ = io::stdout().write_all(text.as_bytes());
    let _ = io::stderr().write_all(shown.as_bytes());
}

fn show_bar(new: String) {
    let mut bar = BAR.lock();
    let _ = io::stderr().write_all(format!("{}{new}", erasure(&bar)).as_bytes());
    *bar = new;
}
