//! A progress bar with the time left. It shows only on a terminal, so logs in files and pipes stay clean.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

const CELLS: u64 = 24;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

pub struct Progress {
    /// What had been done before this run, and so says nothing about its speed.
    first: u64,
    total: u64,
    started: Instant,
    /// `None` if the bar is not shown.
    next_redraw: Option<Instant>,
}

impl Progress {
    pub fn new(first: u64, total: u64) -> Progress {
        let is_shown = io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        let started = Instant::now();
        Progress { first, total, started, next_redraw: (is_shown && total > first).then_some(started) }
    }

    pub fn update(&mut self, done: u64) {
        if let Some(next) = self.next_redraw.as_mut().filter(|next| Instant::now() >= **next) {
            *next = Instant::now() + REDRAW_INTERVAL;
            super::show_bar(self.bar(done.clamp(self.first, self.total), self.started.elapsed()));
        }
    }

    fn bar(&self, done: u64, elapsed: Duration) -> String {
        let fraction = done as f64 / self.total as f64;
        let filled = "#".repeat((fraction * CELLS as f64) as usize);
        let bar = format!(
            "[{filled:-<width$}] {:3}% {done}/{}",
            (100.0 * fraction) as u32,
            self.total,
            width = CELLS as usize
        );
        if done == self.first {
            return bar;
        }
        let left = (elapsed.as_secs_f64() * (self.total - done) as f64 / (done - self.first) as f64).ceil() as u64;
        format!("{bar}, {}:{:02}:{:02} left", left / 3600, left / 60 % 60, left % 60)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.next_redraw.is_some() {
            super::show_bar(String::new());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_counts_only_this_runs_work() {
        let resumed = Progress { first: 400, total: 1000, started: Instant::now(), next_redraw: None };
        assert_eq!(resumed.bar(400, Duration::ZERO), "[#########---------------]  40% 400/1000");
        assert_eq!(
            resumed.bar(500, Duration::from_secs(745)),
            "[############------------]  50% 500/1000, 1:02:05 left"
        );
    }
}
