//! Definitions, weights and solver states: good, damaged and beyond the limits.

mod files;
mod support;
mod text;
mod upgrade;
mod weights;

/// The seconds that `work` takes when nothing else is in its way.
fn shortest_time(work: impl Fn()) -> f64 {
    let run = |_| {
        let start = std::time::Instant::now();
        work();
        start.elapsed()
    };
    (0..5).map(run).min().unwrap().as_secs_f64()
}
