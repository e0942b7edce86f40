//! A plan on a device. Its first run interprets small formulas and trusts a model for the products. On a GPU the second
//! compiles the formulas and times the products.

use std::sync::Arc;

use ferrocaffe_engine::ir::{DType, Node, Op, ValueId, fp16_overflow};
use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::{Location, Plan, Stage};
use ferrocaffe_engine::{Bindings, Error, ErrorKind, Program, Result, error};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::autotune::Tuner;
use crate::kernels::{Fault, Hardware};
use crate::platform::SignalGuard;
use crate::routine::{Resources, Routine, Status};

/// Some drivers start nothing before a flush, so the host flushes early and often, and goes on beside the device.
const STEPS_PER_FLUSH: usize = 16;
const STEPS_BEFORE_FLUSH: usize = 4;

pub(crate) struct OpenClProgram {
    plan: Arc<Plan>,
    routines: Vec<Routine>,
    stages: [StageState; 3],
    resources: Arc<Mutex<Resources>>,
}

struct StageState {
    runs: usize,
    writes_loss: bool,
    may_fault: bool,
}

fn in_layer(node: &Node) -> impl FnOnce(Error) -> Error {
    move |error| error.within(format_args!("layer '{}'", node.layer))
}

impl OpenClProgram {
    pub fn new(plan: Arc<Plan>, resources: Arc<Mutex<Resources>>) -> Result<Self> {
        let gpu = resources.lock().gpu.clone();
        gpu.memory.check_alive()?;
        let tuner = |step| Tuner { gpu: &gpu, hardware: gpu.hardware, plan: &plan, step };
        let choices = (0..plan.steps.len()).map(tuner).map(|tuner| (tuner, tuner.known())).collect_vec();
        gpu.load(&choices.iter().flat_map(|&(tuner, known)| tuner.likely_launches(known, false)).collect_vec())?;
        let routine =
            |(tuner, known): (Tuner<'_>, _)| tuner.routine(known).map_err(in_layer(&plan.steps[tuner.step].node));
        let routines = choices.into_iter().map(routine).try_collect()?;
        let stages = Stage::ALL.map(|stage| {
            let nodes = || plan.steps[plan.stage(stage)].iter().map(|step| &step.node);
            let is_loss = |&value: &ValueId| plan.values[value].location == Location::Loss;
            let is_half = |&value: &ValueId| plan.tensor(value).dtype == DType::F16;
            StageState {
                runs: 0,
                writes_loss: nodes().any(|node| node.outputs.iter().any(is_loss)),
                may_fault: nodes()
                    .any(|node| matches!(node.op, Op::CheckIndices(_)) || node.outputs.iter().any(is_half)),
            }
        });
        Ok(Self { plan, routines, stages, resources })
    }

    /// # Safety
    /// As for [`Program::run`].
    unsafe fn tune(&mut self, resources: &mut Resources, stage: Stage, bindings: &Bindings) -> Result<()> {
        let (gpu, plan, loss) = (resources.gpu.clone(), &*self.plan, resources.mailbox.handle);
        let (hardware, locate) =
            (Hardware { interpreted_elements: 0, ..gpu.hardware }, |value| bindings.locate(plan, value, loss));
        let tuners = plan.stage(stage).map(|step| Tuner { gpu: &gpu, hardware, plan, step });
        let choices = tuners.map(|tuner| (tuner, tuner.known())).collect_vec();
        gpu.load(&choices.iter().flat_map(|&(tuner, known)| tuner.likely_launches(known, true)).collect_vec())?;
        for (tuner, known) in choices {
            let routine = &mut self.routines[tuner.step];
            // SAFETY: the caller vouches for the bindings.
            let mut improve = || unsafe {
                // An earlier step may have had the same problem.
                let known = known.or_else(|| tuner.known());
                *routine =
                    tuner.routine(if known.is_some() { known } else { tuner.autotune(resources, &locate)? })?;
                if log::log_enabled!(log::Level::Debug) { tuner.profile(routine, resources, &locate) } else { Ok(()) }
            };
            // Without room for timing, the model's routine stays.
            improve().or_else(|cause| if cause.kind() == ErrorKind::OutOfMemory { Ok(()) } else { Err(cause) })?;
        }
        resources.free_workspace();
        // What the arena held may have overflowed.
        resources.clear_mailbox().and_then(|()| gpu.memory.finish())
    }

    /// # Safety
    /// As for [`Program::run`].
    unsafe fn enqueue(&mut self, resources: &mut Resources, stage: Stage, bindings: &Bindings) -> Result<()> {
        let (plan, steps) = (&*self.plan, self.plan.stage(stage));
        let needs = self.routines[steps.clone()].iter().map(|routine| routine.workspace_bytes);
        resources.reserve_workspace(needs.max().unwrap_or(0))?;
        let locate = |value| bindings.locate(plan, value, resources.mailbox.handle);
        steps.enumerate().try_for_each(|(position, step)| {
            // Never after the last step: rusticl 22 does not wait for a queue that was just flushed.
            let flushed =
                if position % STEPS_PER_FLUSH == STEPS_BEFORE_FLUSH { resources.queue.flush() } else { Ok(()) };
            // SAFETY: the routine is this step's, the caller vouches for the memory, and the workspace is reserved.
            let enqueued = flushed.and_then(|()| unsafe { self.routines[step].enqueue(resources, &locate) });
            enqueued.map_err(|cause| in_layer(&plan.steps[step].node)(resources.gpu.memory.blame(cause)))
        })
    }

    fn explain(&self, fault: Fault, refused: f32) -> Error {
        let mut nodes = self.plan.steps.iter().map(|step| &step.node);
        let error = match fault {
            Fault::Refusal { step } => nodes.nth(step).and_then(|node| match &node.op {
                Op::CheckIndices(range) => Some(range.refusal(&node.layer, refused)),
                _ => None,
            }),
            Fault::Overflow { value } => {
                nodes.find(|node| node.outputs.contains(&value)).map(|node| fp16_overflow(&node.layer))
            }
        };
        error.unwrap_or_else(|| error!(Internal, "a kernel reported an unknown fault"))
    }
}

// SAFETY: kernels keep within their tensors and check indices, and every run ends by waiting for its queue.
unsafe impl Program for OpenClProgram {
    unsafe fn run(&mut self, stage: Stage, bindings: &Bindings) -> Result<f32> {
        if self.plan.stage(stage).is_empty() {
            return Ok(0.0);
        }
        let shared = self.resources.clone();
        let resources = &mut *shared.lock();
        resources.gpu.memory.finish()?;
        let state = &mut self.stages[stage as usize];
        state.runs += 1;
        let StageState { runs, writes_loss, may_fault } = *state;
        // A driver may compile a kernel as late as its first launch.
        let _signals = (runs <= 2).then(SignalGuard::new);
        if runs == 2 && resources.gpu.hardware.is_gpu {
            // SAFETY: the caller vouches for the bindings.
            unsafe { self.tune(resources, stage, bindings)? };
        }
        // SAFETY: as above, and the work has finished before this returns.
        let enqueued = unsafe { self.enqueue(resources, stage, bindings) };
        if !writes_loss && !may_fault {
            return resources.finish().and(enqueued).map(|()| 0.0);
        }
        let Status { loss, fault, refused } = resources.status().inspect_err(|_| drop(resources.finish()))?;
        match fault {
            Some(fault) => resources.clear_mailbox().and(Err(self.explain(fault, refused))),
            None => enqueued.map(|()| if writes_loss { loss } else { 0.0 }),
        }
    }
}
