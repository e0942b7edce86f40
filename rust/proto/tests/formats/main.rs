//! Definitions, weights and solver states: good, damaged and beyond the limits.

mod files;
mod hdf5;
mod support;
mod text;
mod upgrade;
mod weights;

/// The least processor time that `work` takes in several runs.
fn shortest_time(work: impl Fn()) -> f64 {
    (0..5).map(|_| support::with_processor_time(&work).1).fold(f64::INFINITY, f64::min)
}
