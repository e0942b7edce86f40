//! Chooses how each convolution and matrix product runs: by the library's guess at first, and by timing once a plan
//! has shown that it is used again.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ferrocaffe_engine::ir::{Epilogue, MatMul, Node, Op, ValueId};
use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Address, Result, error};
use parking_lot::Mutex;

use crate::convolution::{Way, Ways};
use crate::cublas::Product;
use crate::driver::Allocation;
use crate::routine::{Call, Routine, Site};
use crate::session::Resources;

/// How many engines of each kind, or algorithms, are timed.
const CONTESTANTS: usize = 12;

/// A contestant is repeated for about this long, so that the cost of a launch does not hide a difference.
const MEASUREMENT: Duration = Duration::from_micros(300);
const MAX_REPEATS: u32 = 24;

const MAX_VERDICTS: usize = 1 << 14;

/// The winner for each problem that was timed on a card. A product's is the `Bare` index of its algorithm.
#[derive(Default)]
pub(crate) struct Verdicts(Mutex<HashMap<String, Way>>);

impl Verdicts {
    fn get(&self, problem: &str) -> Option<Way> {
        self.0.lock().get(problem).copied()
    }

    fn set(&self, problem: String, way: Way) {
        let mut verdicts = self.0.lock();
        if verdicts.len() >= MAX_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(problem, way);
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

    /// The routine that won an earlier contest, if there was one.
    pub fn proven(&self) -> Result<Option<Routine>> {
        let Some(way) = self.resources.gpu.verdicts.get(&self.problem()) else { return Ok(None) };
        match &self.node().op {
            Op::MatMul(product) => {
                Ok(self.products(product, CONTESTANTS)?.into_iter().find(|(own, _)| *own == way).map(|found| found.1))
            }
            _ => Ways::new(self.resources, self.plan, self.step).build(way),
        }
    }

    /// The library's first suggestion.
    pub fn guess(&self) -> Result<Routine> {
        let first = match &self.node().op {
            Op::MatMul(product) => self.products(product, 1)?.pop().map(|(_, routine)| routine),
            _ => {
                let mut ways = Ways::new(self.resources, self.plan, self.step);
                ways.usable(false, 1)?
                    .pop()
                    .map_or_else(|| ways.build(Way::Direct), |(_, routine)| Ok(Some(routine)))?
            }
        };
        first.ok_or_else(|| error!(Device, "cuBLASLt has no algorithm for {:?}", self.node().op))
    }

    fn products(&self, shape: &MatMul, most: usize) -> Result<Vec<(Way, Routine)>> {
        let (resources, node) = (self.resources, self.node());
        let done = Epilogue { gate: None, ..node.epilogue };
        let new_product = || Product::new(&resources.gpu.libraries.cublas, shape, &done, resources.precision);
        let routine = |(index, algorithm)| {
            let call = Call::Product { product: new_product()?, algorithm };
            Ok((Way::Bare(index), Routine::with_rest_of_epilogue(&resources.gpu, self.plan, node, call, done)?))
        };
        new_product()?.algorithms(resources.cublas()?, most)?.into_iter().enumerate().map(routine).collect()
    }

    /// The fastest routine, or `None` if none could be timed, as when memory is short. The step's output is not touched.
    ///
    /// # Safety
    /// The step's operands must be valid at these addresses. Nothing else may be running in the session.
    pub unsafe fn contest(&self, address_of: &dyn Fn(ValueId) -> Address) -> Result<Option<Routine>> {
        let contestants = match &self.node().op {
            Op::MatMul(product) => self.products(product, CONTESTANTS)?,
            _ => {
                let mut ways = Ways::new(self.resources, self.plan, self.step);
                ways.usable(true, CONTESTANTS)?.into_iter().chain(ways.usable(false, CONTESTANTS)?).collect()
            }
        };
        let workspace_bytes = contestants.iter().map(|(_, routine)| routine.workspace_bytes()).max().unwrap_or(0);
        let Ok(scratch) = Scratch::new(self, workspace_bytes) else { return Ok(None) };
        let address_of = |value| scratch.address_of(value).unwrap_or_else(|| address_of(value));
        let site =
            Site { resources: self.resources, lane: 0, workspace: scratch.workspace.address, address_of: &address_of };
        let mut best: Option<(Duration, Way, Routine)> = None;
        for (way, routine) in contestants {
            // SAFETY: the caller vouches for the operands, and the output and the workspace were just allocated.
            let time = unsafe { self.time(&routine, &site, best.as_ref().map(|(time, ..)| *time)) };
            // An engine may refuse to launch, and lose. A fault that ruins the context ends the contest.
            self.resources.lanes[0].stream.synchronise()?;
            log::trace!("{} {} as {way:?}: {time:?}", self.node().layer, self.node().summary());
            if let Some(time) = time.ok().filter(|time| best.as_ref().is_none_or(|(best, ..)| time < best)) {
                best = Some((time, way, routine));
            }
        }
        Ok(best.map(|(time, way, routine)| {
            log::debug!("{} {} runs as {way:?} in {time:?}", self.node().layer, self.node().summary());
            self.resources.gpu.verdicts.set(self.problem(), way);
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
        let site =
            Site { resources: self.resources, lane: 0, workspace: scratch.workspace.address, address_of: &address_of };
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
        let clock = |work: &dyn Fn() -> Result<()>| {
            let start = Instant::now();
            work().and_then(|()| stream.synchronise()).map(|()| start.elapsed())
        };
        // The first run loads the kernel.
        clock(&enqueue)?;
        let rough = clock(&enqueue)?;
        if to_beat.is_some_and(|best| rough > 2 * best + MEASUREMENT) {
            return Ok(rough);
        }
        // A rough time is mostly the launch, if the work is small.
        let repeats = (MEASUREMENT.div_duration_f32(to_beat.unwrap_or(rough / 4)) as u32).clamp(1, MAX_REPEATS);
        let graph = stream.capture(|| (0..repeats).try_for_each(|_| enqueue()))?;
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

    fn address_of(&self, value: ValueId) -> Option<Address> {
        self.outputs.iter().find(|(output, _)| *output == value).map(|(_, allocation)| allocation.address)
    }
}
