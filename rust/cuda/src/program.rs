//! A plan on the GPU. Its first run launches step by step; the second tunes it and captures it as one graph.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferrocaffe_engine::ir::{Layout, Node, Op, fp16_overflow};
use ferrocaffe_engine::plan::{Plan, Stage, Step};
use ferrocaffe_engine::{Address, Bindings, Error, ErrorKind, Program, Result, error};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::autotune::Tuner;
use crate::driver::{Graph, gate};
use crate::kernels::{self, Launch, is_tunable};
use crate::overlap::BucketEvents;
use crate::resources::{Resources, STREAMS, StreamState};
use crate::routine::{Routine, Site, Unloaded};

/// So many plans of a net are autotuned in their second run. A net with more has shapes that come and go, and tuning
/// takes as long as hundreds of runs, so its further plans must first have had that many.
const EAGER_TUNINGS: usize = 24;
const RUNS_BEFORE_LATE_TUNING: usize = 300;

pub(crate) struct GpuProgram {
    plan: Arc<Plan>,
    stages: [StageState; 3],
    /// How often each stage has started.
    runs: [usize; 3],
    routines: Vec<Routine>,
    /// The steps that still run as the heuristic chose.
    untuned: Vec<usize>,
    /// For each step that another stream waits for, the index of its event.
    signals: Vec<Option<usize>>,
    /// For each step, see [`Site::is_reversed`].
    reversed: Vec<bool>,
    bucket_events: BucketEvents,
    resources: Arc<Mutex<Resources>>,
}

/// Every address that a captured graph holds, apart from the session's fixed ones.
#[derive(PartialEq)]
struct Addresses {
    bindings: Bindings,
    workspaces: Vec<Range<Address>>,
}

#[derive(Default)]
struct StageState {
    /// Those of the latest run.
    addresses: Option<Addresses>,
    /// Captured for those addresses.
    graph: Option<Graph>,
}

/// Each convolution goes through its images against the direction of the step that wrote the latest of them.
fn directions(plan: &Plan) -> Vec<bool> {
    let (mut reversed, mut writers) = (Vec::<bool>::new(), vec![None; plan.values.len()]);
    for (index, Step { node, .. }) in plan.steps.iter().enumerate() {
        let images = node.operands().filter(|&value| plan.tensor(value).layout == Layout::ChannelsLast);
        let latest = images.filter_map(|value| writers[value]).max();
        let is_persistent = matches!(node.parts().main.op, Op::Convolve(_) | Op::ConvolveInputGradient(_));
        reversed.push(is_persistent && !latest.is_some_and(|writer: usize| reversed[writer]));
        node.outputs.iter().for_each(|&value| writers[value] = Some(index));
    }
    reversed
}

/// A step's time, with the rates that tell how far it is from the card's limits.
fn with_rates(time: Duration, plan: &Plan, node: &Node) -> String {
    let moved = node.values().filter(|&value| node.hidden().all(|hidden| hidden != value)).unique();
    let bytes: usize = moved.map(|value| plan.tensor(value).bytes()).sum();
    let micros = time.as_secs_f64() * 1e6;
    let [gigabytes, gigaflops] = [bytes, 2 * node.op.products()].map(|amount| amount as f64 / micros / 1e3);
    format!("{micros:.1} us, {gigabytes:.0} GB/s, {gigaflops:.0} GFLOP/s")
}

impl GpuProgram {
    pub fn new(plan: Arc<Plan>, shared: Arc<Mutex<Resources>>) -> Result<Self> {
        let mut resources = shared.lock();
        let gpu = resources.gpu.clone();
        gpu.context.bind()?;
        // The libraries allocate and load kernels whenever they like.
        let _pass = gate::pass();
        let blame = |step: usize| {
            let layer = &plan.steps[step].node.layer;
            move |error: Error| error.within(format_args!("layer '{layer}'"))
        };
        let mut untuned = Vec::new();
        let choose = |step: usize| {
            let (node, tuner) = (&plan.steps[step].node, Tuner { resources: &resources, plan: &plan, step });
            if !is_tunable(node) {
                return Ok(Unloaded::new(&plan, node, kernels::launches(&plan, step, &gpu.card)?));
            }
            let first = || {
                untuned.push(step);
                if resources.history.has_products { tuner.cheapest() } else { tuner.heuristic() }
            };
            tuner.cached().transpose().unwrap_or_else(first).map_err(blame(step))
        };
        let routines = (0..plan.steps.len()).map(choose).collect::<Result<Vec<_>>>()?;
        gpu.load(routines.iter().flat_map(|routine| &routine.launches))?;
        let load = |(step, routine): (usize, Unloaded)| routine.load(&gpu).map_err(blame(step));
        let routines = routines.into_iter().enumerate().map(load).collect::<Result<_>>()?;

        let awaited: Vec<usize> = plan.steps.iter().flat_map(|step| &step.waits).copied().unique().collect();
        let mut signals = vec![None; plan.steps.len()];
        awaited.iter().enumerate().for_each(|(event, &step)| signals[step] = Some(event));
        resources.reserve_events(awaited.len())?;
        resources.history.has_products |= plan.steps.iter().any(|step| is_tunable(&step.node));
        drop(resources);
        let (stages, runs, bucket_events) = Default::default();
        let reversed = directions(&plan);
        Ok(Self { plan, stages, runs, routines, untuned, signals, reversed, bucket_events, resources: shared })
    }

    /// # Safety
    /// As for [`Program::run`].
    unsafe fn tune(&mut self, resources: &Resources, stage: Stage, bindings: &Bindings) -> Result<()> {
        let (plan, steps) = (&self.plan, self.plan.stage(stage));
        let address_of = |value| bindings.locate(plan, value, resources.mailbox.loss_buffer()).address();
        let due = self.untuned.iter().filter(|step| steps.contains(step));
        let launches: Vec<Launch> =
            due.flat_map(|&step| Tuner { resources, plan, step }.candidates().own_launches()).collect();
        let autotune = |step| {
            // SAFETY: the caller vouches for the bindings, and the previous run has finished.
            match unsafe { Tuner { resources, plan, step }.fastest(&address_of) } {
                Ok(Some(fastest)) => self.routines[step] = fastest,
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                // The heuristic's routine stays, and needs no more memory.
                _ => {}
            }
            Ok(())
        };
        let autotune_all = || self.untuned.extract_if(.., |step| steps.contains(step)).try_for_each(autotune);
        resources.gpu.compiling_ahead(&launches, autotune_all)?;
        for step in steps.filter(|_| log::log_enabled!(log::Level::Debug)) {
            let node = &plan.steps[step].node;
            let Some(&output) = node.outputs.first() else { continue };
            // SAFETY: as above.
            let time = match unsafe { Tuner { resources, plan, step }.profile(&self.routines[step], &address_of) } {
                Ok(time) => with_rates(time, plan, node),
                Err(cause) => format!("not timed: {cause}"),
            };
            // A lack of scratch memory or a spoiled capture does not concern the pass. A fault of the card does.
            resources.main_stream().synchronise()?;
            log::debug!("Step {step} of {}, {} to {}: {time}", node.layer, node.summary(), plan.tensor(output));
        }
        Ok(())
    }

    /// Gives the stage's steps to their streams, which fork from the main one and join it again.
    ///
    /// # Safety
    /// As for [`Program::run`], and the workspaces must be reserved.
    unsafe fn enqueue(
        &self,
        resources: &Resources,
        stage: Stage,
        bindings: &Bindings,
        is_captured: bool,
    ) -> Result<()> {
        let plan = &self.plan;
        let main = resources.main_stream();
        let is_used = |stream: &usize| plan.steps[plan.stage(stage)].iter().any(|step| step.stream == *stream);
        let branches: Vec<_> = (1..STREAMS).filter(is_used).map(|stream| &resources.streams[stream].stream).collect();
        let address_of = |value| bindings.locate(plan, value, resources.mailbox.loss_buffer()).address();
        let event_of = |step: usize| self.signals[step].map(|event| &resources.events[event]);

        branches.iter().try_for_each(|branch| branch.follow(main, &resources.fence))?;
        let enqueued = plan.stage(stage).try_for_each(|index| {
            let step = &plan.steps[index];
            let state = &resources.streams[step.stream];
            for event in step.waits.iter().filter_map(|&earlier| event_of(earlier)) {
                state.stream.wait(event)?;
            }
            let site = Site {
                resources,
                stream: step.stream,
                step: Some(index),
                workspace: state.workspace().start,
                address_of: &address_of,
                is_captured,
                is_reversed: self.reversed[index],
            };
            // SAFETY: the routine is this step's, and the caller vouches for the memory.
            let launched = unsafe { self.routines[index].enqueue(&step.node, &site) };
            launched.map_err(|error| error.within(format_args!("layer '{}'", step.node.layer)))?;
            self.bucket_events.mark(index, &state.stream)?;
            event_of(index).map_or(Ok(()), |event| state.stream.record(event))
        });
        // Even after a failure, so that waiting for the main stream waits for them all.
        enqueued.and(branches.iter().try_for_each(|branch| main.follow(branch, &resources.fence)))
    }

    /// # Safety
    /// As for [`Program::run`].
    unsafe fn start(&mut self, resources: &mut Resources, stage: Stage, bindings: &Bindings) -> Result<()> {
        let _pass = gate::pass();
        let is_current = |resources: &Resources, addresses: &Addresses| {
            addresses.bindings == *bindings
                && resources.streams.iter().map(StreamState::workspace).eq(addresses.workspaces.iter().cloned())
        };
        let runs = self.runs[stage as usize];
        self.runs[stage as usize] = runs.saturating_add(1);
        let is_untuned = self.untuned.iter().any(|step| self.plan.stage(stage).contains(step));
        let may_tune = runs >= if resources.history.tunings < EAGER_TUNINGS { 1 } else { RUNS_BEFORE_LATE_TUNING };
        let state = &mut self.stages[stage as usize];
        state.graph.take_if(|_| is_untuned && may_tune);
        if state.graph.is_none() || !state.addresses.as_ref().is_some_and(|addresses| is_current(resources, addresses))
        {
            let previous = std::mem::take(&mut self.stages[stage as usize]).addresses;
            if may_tune {
                resources.history.tunings += usize::from(is_untuned);
                // SAFETY: the caller vouches for the bindings.
                unsafe { self.tune(resources, stage, bindings)? };
                // The first routines may have needed much more.
                if is_untuned {
                    resources.free_workspaces();
                }
            }
            for index in self.plan.stage(stage) {
                resources.reserve_workspace(self.plan.steps[index].stream, self.routines[index].workspace_bytes())?;
                if self.routines[index].calls_cudnn() {
                    resources.cudnn(self.plan.steps[index].stream)?;
                }
            }
            // Capturing pays only if the addresses stay, so they must have been seen twice.
            let is_repeated = previous.is_some_and(|previous| previous.bindings == *bindings);
            // SAFETY: the caller vouches for the bindings, and the workspaces were just reserved.
            let capture =
                || resources.main_stream().capture(|| unsafe { self.enqueue(resources, stage, bindings, true) });
            // Another thread can spoil a capture by waiting for the whole card. This run then goes step by step, which
            // also reports any real fault, and the next one tries again.
            let spoiled = |cause: &_| log::debug!("A plan was not captured: {cause}");
            let graph = is_repeated.then(capture).and_then(|graph| graph.inspect_err(spoiled).ok());
            let workspaces = resources.streams.iter().map(StreamState::workspace).collect();
            self.stages[stage as usize] =
                StageState { addresses: Some(Addresses { bindings: bindings.clone(), workspaces }), graph };
        }
        resources.await_transfers()?;
        // SAFETY: the caller vouches for the bindings, and a graph was captured for these very addresses.
        unsafe {
            match &self.stages[stage as usize].graph {
                Some(graph) => resources.main_stream().replay(graph),
                None => self.enqueue(resources, stage, bindings, false),
            }
        }
    }

    fn refusal(&self, fault: u64) -> ferrocaffe_engine::Error {
        let node = self.plan.steps.get((fault >> 32) as usize - 1).map(|step| &step.node);
        match node.map(|node| (&node.op, &node.layer)) {
            Some((Op::CheckIndices(range), layer)) => range.refusal(layer, f32::from_bits(fault as u32)),
            Some((_, layer)) => fp16_overflow(layer),
            None => error!(Internal, "a kernel reported the unknown fault {fault:#x}"),
        }
    }
}

// SAFETY: kernels keep within their tensors and check indices, and every run ends with a synchronisation.
unsafe impl Program for GpuProgram {
    unsafe fn run(&mut self, stage: Stage, bindings: &Bindings) -> Result<f32> {
        if self.plan.stage(stage).is_empty() {
            return Ok(0.0);
        }
        let shared = self.resources.clone();
        let resources = &mut *shared.lock();
        resources.gpu.context.bind()?;
        let (overlapping, has_new_events) = self.bucket_events.accept(&self.plan, stage, resources.gpu.context)?;
        if has_new_events {
            self.stages[stage as usize].graph = None;
        }
        // SAFETY: the caller vouches for the bindings, and the work has finished before this returns.
        let started = unsafe { self.start(resources, stage, bindings) };
        let serve = |work| self.bucket_events.serve(work, &self.plan, bindings);
        let started = started.and_then(|()| overlapping.map_or(Ok(()), serve));
        let finished = resources.main_stream().synchronise();
        let status = resources.mailbox.take();
        // After a fatal error a library fails too, but only the driver tells why.
        finished.and(started)?;
        if status.fault == 0 { Ok(status.loss) } else { Err(self.refusal(status.fault)) }
    }
}
