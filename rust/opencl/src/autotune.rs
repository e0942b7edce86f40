//! The routine of each step: by a model of the device at first, and by the clock once a plan runs again.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use ferrocaffe_engine::ir::{Node, ValueId};
use ferrocaffe_engine::plan::{ALIGNMENT, Plan};
use ferrocaffe_engine::{BufferOffset, Precision, Result, error};
use ferrocaffe_gpu::autotune::{Problem, fastest, is_tunable, measure};

use crate::algo::{self, Algo};
use crate::gpu::Gpu;
use crate::kernels::{self, Hardware, Launch};
use crate::memory::Scratch;
use crate::routine::{Resources, Routine};

/// What a launch and the wait for it may add to a single run.
const ROUND_TRIP: Duration = Duration::from_micros(40);

#[derive(Clone, Copy)]
pub(crate) struct Tuner<'a> {
    pub gpu: &'a Gpu,
    pub hardware: Hardware,
    pub plan: &'a Plan,
    pub step: usize,
}

impl Tuner<'_> {
    fn node(&self) -> &Node {
        &self.plan.steps[self.step].node
    }

    fn problem(&self) -> Problem<'_> {
        Problem::new(self.plan, self.node(), Precision::Fp32)
    }

    fn candidates(&self) -> Vec<Algo> {
        algo::candidates(self.node(), &self.hardware)
    }

    /// The algorithm to take without timing any: the preferred family's next variant, or the one that was fastest.
    pub fn known(&self) -> Option<Algo> {
        if !is_tunable(self.node()) {
            return None;
        }
        let turn = || self.gpu.turns.take(&self.problem());
        let preferred = self.gpu.preferred.and_then(|preferred| preferred.algo(self.node(), &self.hardware, turn));
        preferred.or_else(|| self.gpu.tune_cache.get(&self.problem()).filter(|algo| self.candidates().contains(algo)))
    }

    /// The algorithms to try, in order, until one can run.
    fn choices(&self, known: Option<Algo>) -> impl Iterator<Item = Algo> {
        let others = std::iter::once_with(|| [self.candidates(), vec![algo::last_resort(self.node())]].concat());
        known.into_iter().chain(others.flatten()).take(if is_tunable(self.node()) { usize::MAX } else { 0 })
    }

    /// The launches that [`Tuner::routine`] or, if `all`, [`Tuner::autotune`] will probably need. Loaded together,
    /// they compile in parallel.
    pub fn likely_launches(&self, known: Option<Algo>, all: bool) -> Vec<Launch> {
        let count = if all && known.is_none() { self.candidates().len().max(1) } else { 1 };
        let of_algo = |algo| algo::launches(algo, self.plan, self.node(), &self.hardware);
        let own = kernels::launches(self.plan, self.step, &self.hardware);
        self.choices(known).take(count).filter_map(of_algo).chain(own).flatten().collect()
    }

    fn routine_of(&self, algo: Algo) -> Result<Option<Routine>> {
        Routine::new(self.gpu, self.hardware, |hardware| algo::launches(algo, self.plan, self.node(), hardware))
    }

    /// The step's whole routine.
    pub fn routine(&self, known: Option<Algo>) -> Result<Routine> {
        let node = self.node();
        let product = match is_tunable(node) {
            true => self.choices(known).find_map(|algo| self.routine_of(algo).transpose()).transpose()?,
            false => Some(Routine::default()),
        };
        let rest = Routine::new(self.gpu, self.hardware, |hardware| kernels::launches(self.plan, self.step, hardware))?;
        let routine = product.zip(rest).map(|(product, rest)| product.then(rest));
        routine.ok_or_else(|| error!(Device, "the OpenCL back end has no kernel for {}", node.op.name()))
    }

    /// Times the candidates, and remembers the fastest.
    ///
    /// # Safety
    /// `locate` must give memory of the planned size for each of the step's operands.
    pub unsafe fn autotune(
        &self,
        resources: &mut Resources,
        locate: &impl Fn(ValueId) -> BufferOffset,
    ) -> Result<Option<Algo>> {
        let (node, candidates) = (self.node(), self.candidates());
        if !is_tunable(node) || candidates.len() < 2 {
            return Ok(None);
        }
        let outputs = self.scratch_outputs(resources)?;
        let time = |&algo: &Algo, to_beat| {
            let Some(mut routine) = self.routine_of(algo)? else { return Ok(None) };
            // SAFETY: by the caller.
            let time = unsafe { self.time(&mut routine, resources, &outputs, locate, to_beat)? };
            log::trace!("{} {} as {:?} {}: {time:?}", node.layer, node.summary(), algo.family, algo.index);
            Ok(Some(time))
        };
        let Some((algo, time)) = fastest(candidates, time)? else { return Ok(None) };
        log::debug!("{} {} runs as {:?} {} in {time:?}", node.layer, node.summary(), algo.family, algo.index);
        self.gpu.tune_cache.set(&self.problem(), algo);
        Ok(Some(algo))
    }

    /// Logs the time of the step alone.
    ///
    /// # Safety
    /// As for [`Tuner::autotune`].
    pub unsafe fn profile(
        &self,
        routine: &mut Routine,
        resources: &mut Resources,
        locate: &impl Fn(ValueId) -> BufferOffset,
    ) -> Result<()> {
        let node = self.node();
        let Some(output) = node.outputs.first().map(|&value| self.plan.tensor(value)) else { return Ok(()) };
        let outputs = self.scratch_outputs(resources)?;
        // SAFETY: by the caller.
        let microseconds = unsafe { self.time(routine, resources, &outputs, locate, None)? }.as_secs_f64() * 1e6;
        log::debug!("Step {} of {}, {} to {output}: {microseconds:.1} us", self.step, node.layer, node.summary());
        Ok(())
    }

    /// Room for each output, because a step may add to its own, and the arena may hold what a later stage needs.
    fn scratch_outputs(&self, resources: &Resources) -> Result<Vec<Scratch>> {
        let bytes = |&value: &ValueId| self.plan.tensor(value).bytes().next_multiple_of(ALIGNMENT);
        self.node().outputs.iter().map(|value| Scratch::new(&resources.gpu.memory, bytes(value))).collect()
    }

    /// By the host's clock, because a warm pass pays for each launch too.
    ///
    /// # Safety
    /// As for [`Tuner::autotune`].
    unsafe fn time(
        &self,
        routine: &mut Routine,
        resources: &mut Resources,
        outputs: &[Scratch],
        locate: &impl Fn(ValueId) -> BufferOffset,
        to_beat: Option<Duration>,
    ) -> Result<Duration> {
        resources.reserve_workspace(routine.workspace_bytes)?;
        let locate = |value| match self.node().outputs.iter().position(|&output| output == value) {
            Some(position) => outputs[position].handle.at(0),
            None => locate(value),
        };
        let (routine, resources) = (RefCell::new(routine), &*resources);
        let time = &|repeats: u32| {
            let start = Instant::now();
            // SAFETY: the caller vouches for the operands, and the outputs and the workspace have their sizes.
            let enqueued = (0..repeats).try_for_each(|_| unsafe { routine.borrow_mut().enqueue(resources, &locate) });
            resources.finish().and(enqueued.map_err(|cause| self.gpu.memory.blame(cause))).map(|()| start.elapsed())
        };
        // Kernels in f32 are long, so one that is plainly behind is not repeated.
        let rough = time(1)?.min(time(1)?);
        match to_beat.is_some_and(|best| rough > best + best / 16 + ROUND_TRIP) {
            true => Ok(rough),
            false => measure(|| Ok(rough), |repeats| Ok(move || time(repeats)), to_beat),
        }
    }
}
