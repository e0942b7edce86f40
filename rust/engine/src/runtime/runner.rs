//! Runs a net's passes: picks the device, and finds each request's plan in a cache or compiles it.

use std::collections::HashSet;
use std::sync::Arc;

use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::compiled_pass::{CompiledPass, Handover};
use super::executable::DeviceSession;
use super::lowered::{Lower, Request};
use super::plan_cache::PlanCache;
use super::table::{Hidden, Table};
use crate::ir::Calibration;
use crate::plan::{Plan, Target};
use crate::random::{self, Rng};
use crate::{Backend, Device, Precision, Result, context, error, fork, settings};

/// Where a net runs.
#[derive(Clone)]
pub(crate) enum Placement {
    /// Wherever the calling thread's mode says.
    FollowsThread,
    Fixed(Arc<dyn Backend>),
}

pub(crate) struct Runner {
    pub table: Table,
    /// A solver's own random state. Without one, random layers draw from the calling thread's.
    pub rng: Option<Rng>,
    /// Whether a forward pass is likely to be followed by a backward pass.
    pub expects_backward: bool,
    /// Whether an update has followed a pass as a call of its own.
    pub expects_update: bool,
    placement: Placement,
    precision: Option<Precision>,
    /// Whether the thread that made the net had a seed.
    was_seeded: bool,
    plans: PlanCache,
    /// The device that was asked for, and what runs there.
    session: Option<(Device, DeviceSession)>,
    /// For the requests that ask for the CPU.
    cpu_session: Option<DeviceSession>,
    latest_plan: Option<Arc<Plan>>,
    /// Set if the latest pass was a forward pass whose backward stage can still run.
    handover: Option<Handover>,
}

impl Runner {
    pub fn new(table: Table, layers: usize, placement: Placement, precision: Option<Precision>) -> Result<Self> {
        Ok(Self {
            table,
            rng: None,
            expects_backward: false,
            expects_update: false,
            placement,
            precision: precision.map_or_else(settings::precision, |precision| Ok(Some(precision)))?,
            was_seeded: context::is_seeded(),
            plans: PlanCache::new(layers)?,
            session: None,
            cpu_session: None,
            latest_plan: None,
            handover: None,
        })
    }

    fn requested_device(&self) -> Device {
        match &self.placement {
            Placement::FollowsThread => context::device(),
            Placement::Fixed(backend) => backend.device(),
        }
    }

    /// The backend of a pass that this thread would start now.
    pub fn backend(&self) -> Result<Arc<dyn Backend>> {
        Ok(match (&self.placement, &self.session) {
            (_, Some((device, session))) if *device == self.requested_device() => session.backend.clone(),
            (Placement::FollowsThread, _) => context::backend_or_fallback(context::device())?,
            (Placement::Fixed(backend), _) => backend.clone(),
        })
    }

    /// That backend, and the precision there.
    pub fn destination(&self) -> Result<(Arc<dyn Backend>, Precision)> {
        let backend = self.backend()?;
        // A net with `force_backward` is there for its gradients.
        let is_calibrated = !self.table.calibration.is_empty() && (self.precision.is_some() || !self.expects_backward);
        let precision = Precision::granted(&*backend, self.precision, is_calibrated)?;
        Ok((backend, precision))
    }

    pub fn set_calibration(&mut self, calibration: Calibration) {
        self.table.calibration = Arc::new(calibration);
        self.forget_plans();
        self.session = None;
    }

    /// That of the pass that has begun.
    pub fn target(&self) -> Target {
        self.session.as_ref().map_or(Target::UNFUSED, |(_, session)| session.backend.target())
    }

    /// The precision of the pass that has begun, if that gives no gradients.
    pub fn inference_precision(&self) -> Option<Precision> {
        self.session
            .as_ref()
            .map(|(_, session)| session.precision)
            .filter(|precision| !Precision::ALL.contains(precision))
    }

    pub fn latest_plan(&self) -> Option<Arc<Plan>> {
        self.latest_plan.clone()
    }

    pub fn forget_plans(&mut self) {
        self.handover = None;
        self.plans.clear();
    }

    fn move_to_requested_device(&mut self) -> Result<()> {
        let requested = self.requested_device();
        if self.session.as_ref().is_none_or(|(device, _)| *device != requested) {
            let (backend, precision) = self.destination()?;
            self.handover = None;
            self.session = None;
            self.plans.clear();
            let is_quantized = !self.table.calibration.is_empty();
            announce(&*backend, self.precision.or(is_quantized.then_some(Precision::Int8)), precision);
            let mut session = DeviceSession::open(backend, precision)?;
            // An older card gives fp32 to nets that did not ask for it.
            if self.precision != Some(Precision::Fp32) && !self.was_seeded && !context::is_seeded() {
                session.waive_repeatability();
            }
            self.session = Some((requested, session));
        }
        Ok(())
    }

    /// Begins a pass on the requested device. Returns what the pass before left for its deferred stage, if anything.
    pub fn begin(&mut self) -> Result<Option<Handover>> {
        if self.session.as_ref().is_some_and(|(_, session)| session.backend.device() != Device::Cpu) {
            fork::check_gpu()?;
        }
        self.move_to_requested_device()?;
        Ok(self.handover.take())
    }

    /// Runs the deferred stage of the latest pass, unless a blob has changed since. Returns whether it did.
    pub fn try_to_resume(&mut self, request: &Request, handover: Handover) -> Result<bool> {
        match (self.plans.latest(request), &mut self.session) {
            (Some(compiled), Some((_, session))) if compiled.can_resume(&self.table, &handover) => {
                compiled.resume(&self.table, session, handover).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// Finds or compiles the plan of a request, and runs its main stage. Returns the loss.
    pub fn run(&mut self, net: &impl Lower, request: &Request) -> Result<f32> {
        if request.forward.is_empty() && request.backward.is_empty() && request.update.is_none() && !request.offloads {
            return Ok(0.0);
        }
        let session = match (&mut self.session, &mut self.cpu_session) {
            (_, Some(cpu)) if request.on_cpu => cpu,
            (_, cpu) if request.on_cpu => {
                cpu.insert(DeviceSession::open(context::backend_or_fallback(Device::Cpu)?, Precision::Fp32)?)
            }
            (Some((_, session)), _) => session,
            (None, _) => return Err(error!(Internal, "a pass has no device")),
        };
        let cached = self.plans.take(request, &self.table);
        let mut compiled = cached.map_or_else(|| CompiledPass::new(net, &mut self.table, session, request), Ok)?;

        if compiled.checks_while_running && request.update.is_some() {
            self.plans.put(compiled);
            // A bad label must stop the pass before it reaches the weights.
            let loss = self.run(net, &Request { update: None, precedes_update: true, ..request.clone() })?;
            self.run(net, &Request { update: request.update.clone(), ..Request::default() })?;
            return Ok(loss);
        }
        if compiled.lowered.draws_random {
            let key = self.rng.as_mut().map_or_else(|| context::fork_rng().next_u64(), Rng::next_u64);
            self.table.set_hidden(Hidden::RandomKey, &random::key_to_elements(key))?;
        }
        self.latest_plan = Some(compiled.executable.plan.clone());
        let outcome = compiled.run(&self.table, session);
        self.plans.put(compiled);
        let (loss, handover) = outcome?;
        self.handover = handover;
        Ok(loss)
    }
}

/// Logs each device and precision the first time that the process uses it.
fn announce(backend: &dyn Backend, requested: Option<Precision>, precision: Precision) {
    type Grant = (Device, [Precision; 2]);
    static ANNOUNCED: Lazy<Mutex<HashSet<Grant>>> = Lazy::new(Mutex::default);
    let requested = requested.unwrap_or(precision);
    let is_news = ANNOUNCED.lock().insert((backend.device(), [requested, precision]));
    if is_news {
        let instead = if requested == precision { String::new() } else { format!(" in place of {requested}") };
        log::info!("Running on {}, precision {precision}{instead}", backend.description());
    }
}
