//! Chooses how each convolution and matrix product runs: by the library's guess at first, and by timing once a plan
//! has shown that it is used again. In fp32 the guess stands.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrocaffe_engine::ir::{Node, Op, ValueId};
use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Address, Precision, Result, error, settings};
use parking_lot::Mutex;

use crate::cache::Cache;
use crate::driver::{Allocation, Stopwatch};
use crate::routine::{Routine, Site};
use crate::session::Resources;
use crate::ways::{Kind, Way, Ways};

/// How many engines of each kind, or algorithms, are timed.
const CONTESTANTS: usize = 12;

/// A contestant is repeated for about this long, so that the cost of a launch does not hide a difference.
const MEASUREMENT: Duration = Duration::from_micros(300);
const LOADING: Duration = Duration::from_millis(50);
const INTERRUPTION: Duration = Duration::from_millis(10);
const MAX_REPEATS: u32 = 24;

const MAX_VERDICTS: usize = 1 << 14;

/// The winner for each problem that was timed on a card, by this process or an earlier one.
pub(crate) struct Verdicts {
    /// The card and the versions, on which the meaning of a way and its speed depend.
    setting: String,
    known: Mutex<HashMap<String, Way>>,
}

impl Verdicts {
    pub fn new(setting: String) -> Self {
        // A way of ours is known by its place among the variants.
        Self { setting: format!("{setting}, {:?}", Kind::ALL.map(Kind::variants)), known: Mutex::default() }
    }

    fn get(&self, problem: &str) -> Option<Way> {
        let known = self.known.lock().get(problem).copied();
        known.or_else(|| {
            Way::from_bytes(&Self::cache().get(&self.key(problem))?).inspect(|&way| self.remember(problem, way))
        })
    }

    fn set(&self, problem: &str, way: Way) {
        self.remember(problem, way);
        Self::cache().put(&self.key(problem), &way.to_bytes());
    }

    fn remember(&self, problem: &str, way: Way) {
        let mut known = self.known.lock();
        if known.len() >= MAX_VERDICTS {
            known.clear();
        }
        known.insert(problem.to_owned(), way);
    }

    fn cache() -> Cache {
        Cache::new(settings::cache_dir(), "tuning")
    }

    fn key(&self, problem: &str) -> String {
        format!("{}\n{problem}", self.setting)
    }
}

/// Whether a step has a choice of routines.
pub(crate) fn has_choice(node: &Node) -> bool {
    node.op.convolution().is_some() || matches!(node.op, Op::MatMul(_))
}

/// One step that has a choice.
pub(crate) struct Choice<'a> {
    pub resources: &'a Resources,
    pub plan: &'a Plan,
    pub step: usize,
}

impl Choice<'_> {
    fn node(&self) -> &Node {
        &self.plan.steps[self.step].node
    }

    fn problem(&self) -> String {
        format!("{} {} {:?}", self.resources.precision, self.node().summary(), self.node().op)
    }

    fn ways(&self) -> Ways<'_> {
        Ways::new(self.resources, self.plan, self.step)
    }

    /// The routine that needs no contest: a preferred one, a repeatable one, or the winner of an earlier contest.
    pub fn proven(&self) -> Result<Option<Routine>> {
        let gpu = &self.resources.gpu;
        if let Some(kind) = gpu.preferred {
            let mut usable = self.ways().usable(kind, if kind.is_ours() { usize::MAX } else { 1 })?;
            if !usable.is_empty() {
                let turn = gpu.preferences.fetch_add(1, Ordering::Relaxed) % usable.len();
                return Ok(Some(usable.swap_remove(turn).1));
            }
        }
        // Timings vary, and each routine rounds in its own way: only the guess gives the same bits every time.
        if self.resources.precision == Precision::Fp32 {
            return self.guess().map(Some);
        }
        self.resources.gpu.verdicts.get(&self.problem()).map_or(Ok(None), |way| self.ways().build(way))
    }

    /// The first suggestion of the library that is most likely to have a good one.
    pub fn guess(&self) -> Result<Routine> {
        let mut ways = self.ways();
        for kind in Kind::ALL {
            if let Some((_, routine)) = ways.usable(kind, 1)?.pop() {
                if kind == Kind::Direct && ways.is_possible(Kind::Engine) {
                    self.warn_of_no_engine();
                }
                return Ok(routine);
            }
        }
        Err(error!(Device, "cuBLASLt has no algorithm for {:?}", self.node().op))
    }

    fn warn_of_no_engine(&self) {
        let (gpu, layer) = (&self.resources.gpu, &self.node().layer);
        let (cudnn, ordinal) = (&gpu.libraries.cudnn.origin, gpu.context.ordinal);
        gpu.lacks_engine.call_once(|| {
            log::warn!("{cudnn} has no engine for layer '{layer}' on GPU {ordinal}, so a slow kernel may run it");
        });
    }

    /// The fastest routine, or `None` if none could be timed, as when memory is short. The step's output is not touched.
    ///
    /// # Safety
    /// The step's operands must be valid at these addresses. Nothing else may be running in the session.
    pub unsafe fn contest(&self, address_of: &dyn Fn(ValueId) -> Address) -> Result<Option<Routine>> {
        let (mut ways, mut contestants) = (self.ways(), Vec::new());
        for kind in Kind::ALL {
            if kind != Kind::Direct || contestants.is_empty() {
                contestants.append(&mut ways.usable(kind, if kind.is_ours() { usize::MAX } else { CONTESTANTS })?);
            }
        }
        let workspace_bytes = contestants.iter().map(|(_, routine)| routine.workspace_bytes()).max().unwrap_or(0);
        let Ok(scratch) = Scratch::new(self, workspace_bytes) else { return Ok(None) };
        let address_of = |value| scratch.address_of(value).unwrap_or_else(|| address_of(value));
        let site = scratch.site(self.resources, &address_of);
        let mut best: Option<(Duration, Way, Routine)> = None;
        for (way, routine) in contestants {
            // SAFETY: the caller vouches for the operands, and the output and the workspace were just allocated.
            let time = unsafe { self.time(&routine, &site, best.as_ref().map(|(time, ..)| *time)) };
            // An engine may refuse to launch, and lose. A fault that ruins the context ends the contest.
            self.resources.lanes[0].stream.synchronise()?;
            log::trace!(
                "{} {} as {way:?}: {time:?}, with {} MiB",
                self.node().layer,
                self.node().summary(),
                routine.workspace_bytes() >> 20
            );
            if let Some(time) = time.ok().filter(|time| best.as_ref().is_none_or(|(best, ..)| time < best)) {
                best = Some((time, way, routine));
            }
        }
        Ok(best.map(|(time, way, routine)| {
            log::debug!("{} {} runs as {way:?} in {time:?}", self.node().layer, self.node().summary());
            self.resources.gpu.verdicts.set(&self.problem(), way);
            routine
        }))
    }

    /// The time of the step alone. Its outputs are not touched.
    ///
    /// # Safety
    /// As for [`Choice::contest`].
    pub unsafe fn profile(&self, routine: &Routine, address_of: &dyn Fn(ValueId) -> Address) -> Result<Duration> {
        let scratch = Scratch::new(self, routine.workspace_bytes())?;
        let address_of = |value| scratch.address_of(value).unwrap_or_else(|| address_of(value));
        let site = scratch.site(self.resources, &address_of);
        // SAFETY: the caller vouches for the operands, and the outputs and the workspace were just allocated.
        unsafe { self.time(routine, &site, None) }
    }

    /// The time of one run within a graph, which is how it will run.
    ///
    /// # Safety
    /// As for [`Routine::enqueue`].
    unsafe fn time(&self, routine: &Routine, site: &Site<'_>, to_beat: Option<Duration>) -> Result<Duration> {
        let stream = &self.resources.lanes[site.lane].stream;
        // SAFETY: the caller vouches for the site.
        let enqueue = || unsafe { routine.enqueue(self.node(), site) };
        let stopwatch = Stopwatch::new(self.resources.gpu.context)?;
        let clock = |work: &dyn Fn() -> Result<()>| stopwatch.time(stream, work);
        // The first run also loads the kernel, but that alone cannot explain being this far behind. Any one run may have
        // been interrupted by another process.
        let is_behind = |time, margin| to_beat.is_some_and(|best| time > 2 * best + margin);
        let mut rough = clock(&enqueue)?;
        for margin in [LOADING, INTERRUPTION] {
            if !is_behind(rough, margin) {
                rough = rough.min(clock(&enqueue)?);
            }
        }
        if is_behind(rough, MEASUREMENT) {
            return Ok(rough);
        }
        // A rough time is mostly the launch, if the work is small.
        let repeats = (MEASUREMENT.div_duration_f32(to_beat.unwrap_or(rough / 4)) as u32).clamp(1, MAX_REPEATS);
        let captured = Site { is_captured: true, ..*site };
        // SAFETY: it is the same memory.
        let graph =
            stream.capture(|| (0..repeats).try_for_each(|_| unsafe { routine.enqueue(self.node(), &captured) }))?;
        // SAFETY: the graph was captured on this site, and finishes before this returns.
        let replay = || clock(&|| unsafe { stream.replay(&graph) });
        Ok(replay()?.min(replay()?).min(replay()?) / repeats)
    }
}

/// Memory for a step's outputs while it is timed.
struct Scratch {
    outputs: Vec<(ValueId, Allocation)>,
    workspace: Allocation,
}

impl Scratch {
    fn new(choice: &Choice<'_>, workspace_bytes: usize) -> Result<Self> {
        let memory = &choice.resources.gpu.memory;
        let allocate = |&value| Ok((value, Allocation::new(memory, choice.plan.tensor(value).bytes())?));
        let outputs = choice.node().outputs.iter().map(allocate).collect::<Result<_>>()?;
        let scratch = Self { outputs, workspace: Allocation::new(memory, workspace_bytes)? };
        memory.finish().map(|()| scratch)
    }

    fn site<'a>(&self, resources: &'a Resources, address_of: &'a dyn Fn(ValueId) -> Address) -> Site<'a> {
        Site { resources, lane: 0, workspace: self.workspace.address, address_of, is_captured: false }
    }

    fn address_of(&self, value: ValueId) -> Option<Address> {
        self.outputs.iter().find(|(output, _)| *output == value).map(|(_, allocation)| allocation.address)
    }
}
