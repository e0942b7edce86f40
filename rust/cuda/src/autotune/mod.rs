//! Chooses the algorithm of each convolution and matrix product: by the libraries' heuristics at first, and by timing
//! once a plan has shown that it is used again. Where bits must repeat, the heuristic's choice stands.

mod candidates;

use std::time::Duration;

use candidates::Candidates;
use ferrocaffe_engine::ir::{Node, ValueId};
use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Address, Result, error};
use ferrocaffe_gpu::autotune::{Problem, fastest, measure};

use crate::algo::{Algo, AlgoFamily, has_favourite};
use crate::driver::{Allocation, Stopwatch};
use crate::kernels;
use crate::resources::Resources;
use crate::routine::{Routine, Site, Unloaded};

/// How many of a library's suggestions are timed for each family.
const MAX_CANDIDATES: usize = 12;
const FEW_CANDIDATES: usize = 3;

/// Chooses and times the routine of one step.
pub(crate) struct Tuner<'a> {
    pub resources: &'a Resources,
    pub plan: &'a Plan,
    pub step: usize,
}

impl Tuner<'_> {
    fn node(&self) -> &Node {
        &self.plan.steps[self.step].node
    }

    fn problem(&self) -> Problem<'_> {
        Problem::new(self.plan, self.node(), self.resources.precision)
    }

    pub fn candidates(&self) -> Candidates<'_> {
        Candidates::new(self.resources, self.plan, self.step)
    }

    /// The routine that needs no timing: one of the preferred family, the heuristic's for repeatable bits, or the cached choice.
    pub fn cached(&self) -> Result<Option<Unloaded>> {
        let gpu = &self.resources.gpu;
        if let Some(family) = gpu.preferred {
            let suits = |&index: &usize| {
                family.launches(index, self.plan, self.step, self.resources.precision, &gpu.card).is_some()
            };
            let variants = Vec::from_iter((0..family.variants()).filter(suits));
            let turn = || gpu.turns.take(&self.problem());
            if !variants.is_empty() {
                return self.candidates().build(Algo { family, index: variants[turn() % variants.len()] });
            }
            if let Some((_, routine)) = self.candidates().usable(family, 1)?.pop() {
                turn();
                return Ok(Some(routine));
            }
        }
        // Timings vary, and each routine rounds differently: only the heuristic gives the same bits every time.
        if self.resources.is_repeatable || gpu.preferred.is_some() {
            return self.heuristic().map(Some);
        }
        gpu.tune_cache.get(&self.problem()).map_or(Ok(None), |algo| self.candidates().build(algo))
    }

    /// The first suggestion of the library that is most likely to have a good one.
    pub fn heuristic(&self) -> Result<Unloaded> {
        let mut candidates = self.candidates();
        for family in AlgoFamily::ALL {
            if let Some((_, routine)) = candidates.usable(family, 1)?.pop() {
                if family == AlgoFamily::Direct && candidates.is_possible(AlgoFamily::Cudnn) {
                    self.warn_of_no_engine();
                }
                return Ok(routine);
            }
        }
        Err(error!(Device, "cuBLASLt has no algorithm for {:?}", self.node().op))
    }

    /// As [`Tuner::heuristic`], for a plan that may run only once. A library takes milliseconds to plan for a shape,
    /// and our kernels have none compiled in.
    pub fn cheapest(&self) -> Result<Unloaded> {
        let (gpu, node) = (&self.resources.gpu, self.node());
        let of = |family: AlgoFamily| family.launches(0, self.plan, self.step, self.resources.precision, &gpu.card);
        let specialised = [AlgoFamily::PointwiseDepthwise, AlgoFamily::Depthwise, AlgoFamily::SmallGemm];
        let launches = specialised.into_iter().find_map(of).or_else(|| {
            let main = kernels::likely_implicit_gemm(self.plan, node.parts().main, &gpu.card)?;
            Some(kernels::with_unfused_parts(self.plan, node, main, &gpu.card))
        });
        let Some(launches) = launches else {
            log::debug!("{} {} is left to a library", node.layer, node.summary());
            return self.heuristic();
        };
        Ok(Unloaded::new(self.plan, node, launches))
    }

    fn warn_of_no_engine(&self) {
        let (gpu, layer) = (&self.resources.gpu, &self.node().layer);
        let (cudnn, ordinal) = (&gpu.libraries.cudnn.origin, gpu.context.ordinal);
        gpu.lacks_engine.call_once(|| {
            log::warn!("{cudnn} has no engine for layer '{layer}' on GPU {ordinal}, so a slow kernel may run it");
        });
    }

    /// The fastest routine, or `None` if none could be timed, as when memory is short. The outputs are not touched.
    ///
    /// # Safety
    /// The step's operands must be valid at these addresses. Nothing else may be running in the session.
    pub unsafe fn fastest(&self, address_of: &dyn Fn(ValueId) -> Address) -> Result<Option<Routine>> {
        // Another step may have had the same problem.
        if let Some(cached) = self.cached()? {
            return cached.load(&self.resources.gpu).map(Some);
        }
        let mut candidates = self.candidates();
        let mut usable = Vec::new();
        let Resources { gpu, precision, .. } = self.resources;
        let has_favourite = has_favourite(self.plan, self.step, *precision, &gpu.card);
        let suggestions = if has_favourite { FEW_CANDIDATES } else { MAX_CANDIDATES };
        for family in AlgoFamily::ALL {
            if family != AlgoFamily::Direct || usable.is_empty() {
                let most = if family.is_ours() { usize::MAX } else { suggestions };
                usable.append(&mut candidates.usable(family, most)?);
            }
        }
        gpu.load(usable.iter().flat_map(|(_, routine)| &routine.launches))?;
        let usable =
            usable.into_iter().map(|(algo, routine)| Ok((algo, routine.load(gpu)?))).collect::<Result<Vec<_>>>()?;
        let workspace_bytes = usable.iter().map(|(_, routine)| routine.workspace_bytes()).max().unwrap_or(0);
        let Ok(scratch) = Scratch::new(self, workspace_bytes) else { return Ok(None) };
        let address_of = |value| scratch.address_of(value).unwrap_or_else(|| address_of(value));
        let site = scratch.site(self.resources, &address_of);
        let (layer, summary) = (&self.node().layer, self.node().summary());
        let time = |(Algo { family, index }, routine): &(Algo, Routine), to_beat| {
            // SAFETY: the caller vouches for the operands, and the output and the workspace were just allocated.
            let time = unsafe { self.time(routine, &site, to_beat) };
            // An engine may refuse to launch, and lose. A fault that ruins the context ends the tuning.
            self.resources.main_stream().synchronise()?;
            let mebibytes = routine.workspace_bytes() >> 20;
            log::trace!("{layer} {summary} as {family:?} {index}: {time:?}, with {mebibytes} MiB");
            Ok(time.ok())
        };
        Ok(fastest(usable, time)?.map(|((algo, routine), time)| {
            log::debug!("{layer} {summary} runs as {:?} {} in {time:?}", algo.family, algo.index);
            self.resources.gpu.tune_cache.set(&self.problem(), algo);
            routine
        }))
    }

    /// The time of the step alone. Its outputs are not touched.
    ///
    /// # Safety
    /// As for [`Tuner::fastest`].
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
        let stream = &self.resources.streams[site.stream].stream;
        let stopwatch = &Stopwatch::new(self.resources.gpu.context)?;
        // SAFETY: the caller vouches for the site.
        let enqueue = |site: &Site<'_>| unsafe { routine.enqueue(self.node(), site) };
        let batch = |repeats: u32| {
            let captured = Site { is_captured: true, ..*site };
            let graph = stream.capture(|| (0..repeats).try_for_each(|_| enqueue(&captured)))?;
            // SAFETY: the graph was captured on this site, and finishes before this returns.
            Ok(move || stopwatch.time(stream, &|| unsafe { stream.replay(&graph) }))
        };
        measure(|| stopwatch.time(stream, &|| enqueue(site)), batch, to_beat)
    }
}

/// Memory for a step's outputs while it is timed.
struct Scratch {
    outputs: Vec<(ValueId, Allocation)>,
    workspace: Allocation,
}

impl Scratch {
    fn new(tuner: &Tuner<'_>, workspace_bytes: usize) -> Result<Self> {
        let memory = &tuner.resources.gpu.memory;
        let allocate = |&value| Ok((value, Allocation::new(memory, tuner.plan.tensor(value).extent_bytes())?));
        let outputs = tuner.node().outputs.iter().map(allocate).collect::<Result<_>>()?;
        let scratch = Self { outputs, workspace: Allocation::new(memory, workspace_bytes)? };
        memory.finish().map(|()| scratch)
    }

    fn site<'a>(&self, resources: &'a Resources, address_of: &'a dyn Fn(ValueId) -> Address) -> Site<'a> {
        Site {
            resources,
            stream: 0,
            step: None,
            workspace: self.workspace.address,
            address_of,
            is_captured: false,
            is_reversed: false,
        }
    }

    fn address_of(&self, value: ValueId) -> Option<Address> {
        self.outputs.iter().find(|(output, _)| *output == value).map(|(_, allocation)| allocation.address)
    }
}
