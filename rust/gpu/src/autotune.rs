//! Autotuning: how long to time a candidate, the choice of the fastest, and the cache of those choices.
//!
//! A backend lists the candidates for a step, and runs them by its device's clock.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, Hash, Hasher};
use std::time::Duration;

use ferrocaffe_engine::ir::{DType, Epilogue, Node, Op, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Precision, Result, settings};
use parking_lot::Mutex;
use twox_hash::XxHash64;

use crate::cache::Cache;

/// A candidate is repeated for about this long, so that the cost of a launch does not hide a difference.
const MEASUREMENT: Duration = Duration::from_micros(300);
const MAX_REPEATS: u32 = 24;

/// The most that loading its kernel, or another process on the device, is expected to add to one run.
const LOADING: Duration = Duration::from_millis(50);
const INTERRUPTION: Duration = Duration::from_millis(10);

const MAX_ENTRIES_IN_MEMORY: usize = 1 << 14;

/// Whether a step has a choice of algorithms.
pub fn is_tunable(node: &Node) -> bool {
    let op = &node.parts().main.op;
    op.convolution().is_some() || matches!(op, Op::MatMul(_))
}

/// An algorithm: one of a backend's families, and the variant of our kernel or the rank of a library's suggestion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Algo<Family> {
    pub family: Family,
    pub index: usize,
}

/// All about a step on which the choice of its algorithm depends.
#[derive(Hash)]
pub struct Problem<'a> {
    precision: Precision,
    parts: Vec<Part<'a>>,
}

#[derive(Hash)]
struct Part<'a> {
    op: &'a Op,
    /// The inputs and outputs, and the epilogue's operands.
    inputs: Vec<Format>,
    outputs: Vec<Format>,
    epilogue: [Option<Format>; 3],
    relu: bool,
}

#[derive(Hash)]
struct Format {
    dtype: DType,
    is_view: bool,
    is_hidden: bool,
}

impl<'a> Problem<'a> {
    pub fn new(plan: &Plan, node: &'a Node, precision: Precision) -> Self {
        let format = |value: ValueId| Format {
            dtype: plan.tensor(value).dtype,
            is_view: plan.values[value].first_channel.is_some(),
            is_hidden: node.hidden().any(|hidden| hidden == value),
        };
        let part = |part: &'a Node| {
            let Epilogue { bias, addend, relu, gate } = part.epilogue;
            let [inputs, outputs] =
                [&part.inputs, &part.outputs].map(|values| values.iter().copied().map(format).collect());
            Part { op: &part.op, inputs, outputs, epilogue: [bias, addend, gate].map(|value| value.map(format)), relu }
        };
        Self { precision, parts: node.all_parts().iter().map(part).collect() }
    }
}

/// For a backend that prefers one family: the steps of each problem take its variants in turn. One count for all
/// problems would let the timing of threads choose the kernels.
#[derive(Default)]
pub struct Turns(Mutex<HashMap<u64, usize>>);

impl Turns {
    /// A number that is one higher at each call for this problem. Problems start at different ones.
    pub fn take(&self, problem: &Problem<'_>) -> usize {
        let key = BuildHasherDefault::<XxHash64>::default().hash_one(problem);
        let mut counts = self.0.lock();
        let count = counts.entry(key).or_default();
        *count += 1;
        usize::from(key as u16) + *count
    }

    /// How many have been taken.
    pub fn count(&self) -> usize {
        self.0.lock().values().sum()
    }
}

/// The fastest algorithm for each problem that was timed on a device, by this process or an earlier one.
///
/// An answer is only a hint: the backend must check that the algorithm can run the step.
pub struct TuneCache<Family: 'static> {
    families: &'static [Family],
    /// Has hashed the environment.
    hasher: XxHash64,
    in_memory: Mutex<HashMap<u64, Algo<Family>>>,
}

impl<Family: Copy + PartialEq> TuneCache<Family> {
    /// `environment` is all else on which an algorithm's meaning and speed depend, such as the device and versions.
    pub fn new(families: &'static [Family], environment: impl Hash) -> Self {
        let mut hasher = XxHash64::with_seed(0);
        environment.hash(&mut hasher);
        Self { families, hasher, in_memory: Mutex::default() }
    }

    pub fn get(&self, problem: &Problem<'_>) -> Option<Algo<Family>> {
        let key = self.key(problem);
        let known = self.in_memory.lock().get(&key).copied();
        known.or_else(|| self.decode(&on_disk().get(&key.to_string())?).inspect(|&algo| self.remember(key, algo)))
    }

    pub fn set(&self, problem: &Problem<'_>, algo: Algo<Family>) {
        let key = self.key(problem);
        self.remember(key, algo);
        if let Some(bytes) = self.encode(algo) {
            on_disk().put(&key.to_string(), &bytes);
        }
    }

    fn key(&self, problem: &Problem<'_>) -> u64 {
        let mut hasher = self.hasher.clone();
        problem.hash(&mut hasher);
        hasher.finish()
    }

    fn remember(&self, key: u64, algo: Algo<Family>) {
        let mut in_memory = self.in_memory.lock();
        if in_memory.len() >= MAX_ENTRIES_IN_MEMORY {
            in_memory.clear();
        }
        in_memory.insert(key, algo);
    }

    /// The family's position, and the index.
    fn encode(&self, algo: Algo<Family>) -> Option<[u8; 2]> {
        let family = self.families.iter().position(|&family| family == algo.family)?;
        Some([family.try_into().ok()?, algo.index.try_into().ok()?])
    }

    fn decode(&self, bytes: &[u8]) -> Option<Algo<Family>> {
        let &[family, index] = bytes else { return None };
        Some(Algo { family: *self.families.get(usize::from(family))?, index: index.into() })
    }
}

fn on_disk() -> Cache {
    Cache::new(settings::cache_dir(), "tuning")
}

/// The fastest candidate with its time. `time` is also given the best time so far, and answers `None` for a candidate
/// that cannot run.
pub fn fastest<C>(
    candidates: impl IntoIterator<Item = C>,
    mut time: impl FnMut(&C, Option<Duration>) -> Result<Option<Duration>>,
) -> Result<Option<(C, Duration)>> {
    let mut best: Option<(C, Duration)> = None;
    for candidate in candidates {
        let to_beat = best.as_ref().map(|&(_, time)| time);
        if let Some(time) = time(&candidate, to_beat)?.filter(|&time| to_beat.is_none_or(|best| time < best)) {
            best = Some((candidate, time));
        }
    }
    Ok(best)
}

/// The time of one run of a candidate; only a rough one if it is far behind `to_beat`.
///
/// `time_once` times a single launch. `batch` prepares so many runs as a warm plan would launch them, and returns what
/// times them all.
pub fn measure<TimeBatch: Fn() -> Result<Duration>>(
    time_once: impl Fn() -> Result<Duration>,
    batch: impl FnOnce(u32) -> Result<TimeBatch>,
    to_beat: Option<Duration>,
) -> Result<Duration> {
    let is_behind = |time, margin| to_beat.is_some_and(|best| time > 2 * best + margin);
    let mut rough = time_once()?;
    for margin in [LOADING, INTERRUPTION] {
        if !is_behind(rough, margin) {
            rough = rough.min(time_once()?);
        }
    }
    if is_behind(rough, MEASUREMENT) {
        return Ok(rough);
    }
    // A rough time is mostly the launch, if the work is small.
    let repeats = (MEASUREMENT.div_duration_f32(to_beat.unwrap_or(rough / 4)) as u32).clamp(1, MAX_REPEATS);
    let time_batch = batch(repeats)?;
    Ok(time_batch()?.min(time_batch()?).min(time_batch()?) / repeats)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn the_fastest_wins_although_its_kernel_loads_slowly() {
        // In microseconds, of the first run and of later ones. The second candidate cannot run.
        let candidates = [Some([100, 100]), None, Some([40_000, 60]), Some([90_000, 90_000]), Some([80, 80])];
        let time = |candidate: &Option<[u64; 2]>, to_beat| {
            let Some([first, later]) = candidate.map(|times| times.map(Duration::from_micros)) else { return Ok(None) };
            let next = Cell::new(first);
            let batch = |repeats| {
                assert!(later < LOADING, "a hopeless candidate was repeated");
                Ok(move || Ok(later * repeats))
            };
            measure(|| Ok(next.replace(later)), batch, to_beat).map(Some)
        };
        assert_eq!(fastest(candidates, time), Ok(Some((candidates[2], Duration::from_micros(60)))));
    }

    #[test]
    fn a_stored_algorithm_is_read_back_and_anything_else_is_a_miss() {
        let cache = TuneCache::new(&['a', 'b'], "device");
        let algo = Algo { family: 'b', index: 35 };
        assert_eq!(cache.decode(&cache.encode(algo).unwrap()), Some(algo));
        assert!([&[][..], &[2, 0], b"Engine 1"].iter().all(|bytes| cache.decode(bytes).is_none()));
    }
}
