//! Runs a net's passes: picks the device, cuts the pass at host layers, and finds or makes each part's plan.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::compiled::{Compiled, Handover};
use super::executable::Machine;
use super::lowering::Request;
use super::structure::{Body, Structure};
use super::table::{Hidden, Table};
use crate::plan::Plan;
use crate::random::{self, Rng};
use crate::solver::Rule;
use crate::{Backend, Device, Phase, Precision, Result, context, error, settings};

/// How many plans, for different shapes, one kind of pass keeps.
const PLANS_PER_PASS: usize = 8;

/// Where a net runs.
#[derive(Clone)]
pub(super) enum Placement {
    /// Wherever the calling thread's mode says.
    FollowsThread,
    Fixed(Arc<dyn Backend>),
}

/// What happens to the weights after a pass.
#[derive(Clone, Copy)]
pub(crate) enum Update<'a> {
    None,
    /// The caller updates them, once it has seen the gradients.
    Follows,
    Fused {
        rule: &'a Rule,
        rate: f32,
    },
}

impl<'a> Update<'a> {
    fn rule(self) -> Option<&'a Rule> {
        if let Self::Fused { rule, .. } = self { Some(rule) } else { None }
    }
}

/// The layers of a pass, whether its backward part is deferred, and whether it updates.
type PassKind = (Range<usize>, Range<usize>, bool, bool);

fn kind_of(request: &Request) -> PassKind {
    (request.forward.clone(), request.backward.clone(), request.deferred, request.update.is_some())
}

pub(super) struct Runner {
    pub table: Table,
    /// A solver's own random state. Without one, random layers draw from the calling thread's.
    pub rng: Option<Rng>,
    placement: Placement,
    precision: Option<Precision>,
    /// For each kind of pass, the most recently used plan first.
    plans: HashMap<PassKind, Vec<Compiled>>,
    /// The device that was asked for, and what runs there.
    machine: Option<(Device, Machine)>,
    latest_plan: Option<Arc<Plan>>,
    /// Set if the latest pass was a forward pass whose backward stage can still run.
    handover: Option<Handover>,
    /// Whether a forward pass is likely to be followed by a backward pass.
    expects_backward: bool,
}

impl Runner {
    pub fn new(net: &Structure, table: Table, placement: Placement, precision: Option<Precision>) -> Result<Self> {
        Ok(Self {
            table,
            rng: None,
            placement,
            precision: precision.map_or_else(settings::precision, |precision| Ok(Some(precision)))?,
            plans: HashMap::new(),
            machine: None,
            latest_plan: None,
            handover: None,
            expects_backward: net.phase == Phase::Train || net.force_backward,
        })
    }

    fn requested_device(&self) -> Device {
        match &self.placement {
            Placement::FollowsThread => context::device(),
            Placement::Fixed(backend) => backend.device(),
        }
    }

    /// The backend and precision of a pass that this thread would start now.
    pub fn destination(&self) -> Result<(Arc<dyn Backend>, Precision)> {
        let backend = match (&self.placement, &self.machine) {
            (_, Some((device, machine))) if *device == self.requested_device() => machine.backend.clone(),
            (Placement::FollowsThread, _) => context::backend_or_fallback(context::device())?,
            (Placement::Fixed(backend), _) => backend.clone(),
        };
        let precision = backend.precision(self.precision);
        Ok((backend, precision))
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
        if self.machine.as_ref().is_none_or(|(device, _)| *device != requested) {
            let (backend, precision) = self.destination()?;
            (self.handover, self.machine) = (None, None);
            self.plans.clear();
            announce(&*backend, precision);
            self.machine = Some((requested, Machine::open(backend, precision)?));
        }
        Ok(())
    }

    /// Runs layers forward, then layers backward, then an update. Returns the loss.
    pub fn run(
        &mut self,
        net: &Structure,
        forward: Range<usize>,
        backward: Range<usize>,
        update: Update<'_>,
    ) -> Result<f32> {
        let (precedes_update, update) = (matches!(update, Update::Follows), update.rule());
        self.move_to_requested_device()?;
        let handover = self.handover.take();
        let all = 0..net.layers.len();
        let is_cut = |&index: &usize| !net.layers[index].bottoms.is_empty();
        // A forward and a backward call share one plan, and its arena, unless a host layer comes between.
        let can_defer =
            update.is_none() && !net.host_layers.iter().any(|index| is_cut(index) || net.layers[*index].needs_backward);
        let deferring = Request { forward: all.clone(), backward: all.clone(), deferred: true, ..Request::default() };

        if can_defer && forward.is_empty() && backward == all {
            if let Some(handover) = handover
                && self.try_to_resume(&deferring, handover)?
            {
                return Ok(0.0);
            }
            if !std::mem::replace(&mut self.expects_backward, true) {
                // From now on the deferred stage serves, so the blobs that this pass needs are not marked as wanted.
                self.table.recover_all()?;
            }
        } else {
            drop(handover);
        }

        let hosts = |range: &Range<usize>| {
            net.host_layers.iter().copied().filter(|index| range.contains(index)).collect::<Vec<_>>()
        };
        let (cuts, sources): (Vec<usize>, Vec<usize>) = hosts(&forward).into_iter().partition(is_cut);
        sources.into_iter().try_for_each(|index| self.forward_on_host(net, index))?;
        if can_defer && self.expects_backward && forward == all && backward.is_empty() {
            return self.run_plan(net, &deferring);
        }

        let mut loss = 0.0;
        let mut rest = Request { forward, backward, deferred: false, update: update.cloned(), precedes_update };
        for index in cuts {
            loss += self.run_plan(net, &Request { forward: rest.forward.start..index, ..Request::default() })?;
            self.forward_on_host(net, index)?;
            // It stays in the range for the sake of its loss weights.
            rest.forward.start = index;
        }
        for index in hosts(&rest.backward).into_iter().rev().filter(|&index| net.layers[index].needs_backward) {
            let forward = std::mem::take(&mut rest.forward);
            loss +=
                self.run_plan(net, &Request { forward, backward: index + 1..rest.backward.end, ..Request::default() })?;
            let layer = &net.layers[index];
            if let Body::Host(host) = &layer.body {
                host.lock().backward(&layer.io).map_err(|error| layer.blame(error))?;
            }
            rest.backward.end = index;
        }
        Ok(loss + self.run_plan(net, &rest)?)
    }

    fn forward_on_host(&mut self, net: &Structure, index: usize) -> Result<()> {
        let layer = &net.layers[index];
        let Body::Host(host) = &layer.body else { return Ok(()) };
        let mut host = host.lock();
        host.reshape(&layer.io).and_then(|()| host.forward(&layer.io)).map_err(|error| layer.blame(error))?;
        layer.tops.iter().try_for_each(|&top| self.table.restore_loss_weight(net.blobs[top].id))
    }

    fn try_to_resume(&mut self, request: &Request, handover: Handover) -> Result<bool> {
        let latest = self.plans.get_mut(&kind_of(request)).and_then(|plans| plans.first_mut());
        match (latest, &mut self.machine) {
            (Some(compiled), Some((_, machine))) if compiled.can_resume(&self.table, &handover) => {
                compiled.resume(&self.table, machine, handover).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    fn run_plan(&mut self, net: &Structure, request: &Request) -> Result<f32> {
        if request.forward.is_empty() && request.backward.is_empty() && request.update.is_none() {
            return Ok(0.0);
        }
        let (_, machine) = self.machine.as_mut().ok_or_else(|| error!(Internal, "a pass has no device"))?;
        // There is room for each layer alone in both directions, as timing needs, but not for every range.
        if self.plans.len() > 2 * net.layers.len() + 16 {
            self.plans.clear();
        }
        let plans = self.plans.entry(kind_of(request)).or_default();
        let found = plans.iter().position(|plan| plan.request == *request && plan.applies(&self.table));
        let compiled = match found.map(|position| plans.remove(position)) {
            Some(compiled) if !compiled.is_outdated(&self.table) => compiled,
            _ => {
                plans.truncate(PLANS_PER_PASS - 1);
                Compiled::new(net, &mut self.table, machine, request)?
            }
        };
        plans.insert(0, compiled);
        let compiled = &mut plans[0];

        if compiled.checks_while_running && request.update.is_some() {
            // A bad label must stop the pass before it reaches the weights.
            let loss = self.run_plan(net, &Request { update: None, precedes_update: true, ..request.clone() })?;
            self.run_plan(net, &Request { update: request.update.clone(), ..Request::default() })?;
            return Ok(loss);
        }
        if compiled.lowered.draws_random {
            let key = self.rng.as_mut().map_or_else(|| context::fork_rng().next_u64(), Rng::next_u64);
            self.table.set_hidden(Hidden::RandomKey, &random::key_to_elements(key))?;
        }
        self.latest_plan = Some(compiled.executable.plan.clone());
        let loss;
        (loss, self.handover) = compiled.run(&self.table, machine)?;
        Ok(loss)
    }
}

/// Logs each device and precision the first time that the process uses it.
fn announce(backend: &dyn Backend, precision: Precision) {
    static ANNOUNCED: Lazy<Mutex<HashSet<(Device, Precision)>>> = Lazy::new(Mutex::default);
    let is_news = ANNOUNCED.lock().insert((backend.device(), precision));
    if is_news {
        log::info!("Running on {}, precision {precision}", backend.description());
    }
}
