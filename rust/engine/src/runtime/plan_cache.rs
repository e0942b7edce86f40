//! Keeps a net's compiled passes, within one budget for the whole process.
//!
//! A net always has its latest two plans of each kind of pass. Older ones are *spare*. Once the spare plans of all nets
//! outgrow the budget, the least recently used go, whichever net they belong to.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::compiled_pass::CompiledPass;
use super::lowered::Request;
use super::table::Table;
use crate::ir::BlobId;
use crate::memory::Fingerprint;
use crate::{Result, settings};

/// Accumulating gradients takes turns between two plans, so no budget may cost a net one of them.
const RECENT_PLANS: usize = 2;

/// Plans for devices have a budget of their own, so many times as large. They cost far more to make again, and their
/// constants may be a whole model's folded weights.
const DEVICE_BUDGET_FACTOR: usize = 8;

/// The spare plans of each net that has had any. Whoever holds this lock may take theirs, but not the reverse.
static NETS: Mutex<Vec<Arc<Mutex<Spares>>>> = Mutex::new(Vec::new());

#[derive(PartialEq, Eq, Hash)]
struct PassKind {
    forward: Range<usize>,
    backward: Range<usize>,
    deferred: bool,
    updates: bool,
}

impl PassKind {
    fn of(request: &Request) -> Self {
        Self {
            forward: request.forward.clone(),
            backward: request.backward.clone(),
            deferred: request.deferred,
            updates: request.update.is_some(),
        }
    }
}

/// All that a search needs is here, since visiting a thousand plans would take longer than a small net's pass.
struct Spare {
    compiled: Box<CompiledPass>,
    /// When it became spare.
    since: u64,
    /// The first blob whose shape it assumed, which is usually the input, and that shape.
    first_shape: Option<(BlobId, Fingerprint)>,
    constants: Fingerprint,
    own_bytes: usize,
    /// Plans often share their constants, which then count only for the one that was used last.
    constants_bytes: usize,
}

impl Spare {
    fn bytes(&self) -> usize {
        self.own_bytes + self.constants_bytes
    }
}

/// One net's spare plans, the oldest first.
struct Spares {
    plans: VecDeque<Spare>,
    bytes: usize,
    is_on_device: bool,
}

impl Spares {
    fn remove(&mut self, position: usize) -> Option<CompiledPass> {
        let spare = self.plans.remove(position)?;
        self.bytes -= spare.bytes();
        Some(*spare.compiled)
    }

    fn add(&mut self, compiled: CompiledPass, recent: &[CompiledPass]) {
        static CLOCK: AtomicU64 = AtomicU64::new(0);
        let constants = compiled.executable.constants_recipe();
        self.plans.iter_mut().filter(|spare| spare.constants == constants).for_each(|spare| spare.constants_bytes = 0);
        let is_in_use = recent.iter().any(|other| other.executable.constants_recipe() == constants);
        self.plans.push_back(Spare {
            since: CLOCK.fetch_add(1, Ordering::Relaxed),
            first_shape: compiled.lowered.assumed_shapes.first().map(|(id, shape)| (*id, Fingerprint::of(shape))),
            constants,
            own_bytes: compiled.estimated_bytes(),
            constants_bytes: if is_in_use { 0 } else { compiled.executable.plan.constants_bytes },
            compiled: Box::new(compiled),
        });
        self.bytes = self.plans.iter().map(Spare::bytes).sum();
    }
}

pub(super) struct PlanCache {
    /// For each kind of pass, the latest first.
    recent: HashMap<PassKind, Vec<CompiledPass>>,
    /// With more kinds than this, the cache starts afresh.
    max_kinds: usize,
    spares: Option<Arc<Mutex<Spares>>>,
    budget: usize,
}

impl PlanCache {
    pub fn new(layers: usize) -> Result<Self> {
        // Room for each layer alone in both directions, as timing needs, but not for every range.
        let max_kinds = 2 * layers + 16;
        Ok(Self { recent: HashMap::new(), max_kinds, spares: None, budget: settings::plan_cache_bytes()? })
    }

    pub fn clear(&mut self) {
        self.recent.clear();
        if let Some(spares) = self.spares.take() {
            NETS.lock().retain(|other| !Arc::ptr_eq(other, &spares));
        }
    }

    /// The plan of the latest pass of this kind.
    pub fn latest(&mut self, request: &Request) -> Option<&mut CompiledPass> {
        self.recent.get_mut(&PassKind::of(request))?.first_mut()
    }

    /// Takes out the plan for the request and the blobs as they are, if there is one.
    pub fn take(&mut self, request: &Request, table: &Table) -> Option<CompiledPass> {
        let suits = |compiled: &CompiledPass| compiled.request == *request && compiled.applies(table);
        let recent = self.recent.get_mut(&PassKind::of(request))?;
        let found = if let Some(position) = recent.iter().position(suits) {
            Some(recent.remove(position))
        } else {
            let mut spares = self.spares.as_ref()?.lock();
            let mut present = BTreeMap::new();
            let mut has_shape = |(id, shape): (BlobId, Fingerprint)| {
                *present.entry(id).or_insert_with(|| Fingerprint::of(table.blob(id).shape())) == shape
            };
            let is_it = |spare: &Spare| spare.first_shape.is_none_or(&mut has_shape) && suits(&spare.compiled);
            let position = spares.plans.iter().rposition(is_it)?;
            spares.remove(position)
        };
        found.filter(|compiled| !compiled.is_outdated(table))
    }

    /// Makes a plan the latest of its kind. It should have run, since that tells whose constants it shares.
    pub fn put(&mut self, compiled: CompiledPass) {
        if self.recent.len() > self.max_kinds {
            self.clear();
        }
        let recent = self.recent.entry(PassKind::of(&compiled.request)).or_default();
        let oldest = if recent.len() == RECENT_PLANS { recent.pop() } else { None };
        recent.insert(0, compiled);
        let Some(oldest) = oldest else { return };
        // A net that moves to another device clears its cache.
        let is_on_device = oldest.executable.is_on_device;
        let spares = self.spares.get_or_insert_with(|| {
            let spares = Arc::new(Mutex::new(Spares { plans: VecDeque::new(), bytes: 0, is_on_device }));
            NETS.lock().push(Arc::clone(&spares));
            spares
        });
        spares.lock().add(oldest, recent);
        let budget = self.budget.saturating_mul(if is_on_device { DEVICE_BUDGET_FACTOR } else { 1 });
        while evict_one(is_on_device, budget).is_some() {}
    }
}

impl Drop for PlanCache {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Takes out the oldest spare plan if the process is over the budget. It is dropped once the locks are released.
fn evict_one(is_on_device: bool, budget: usize) -> Option<CompiledPass> {
    let nets = NETS.lock();
    let alike = || nets.iter().filter(|net| net.lock().is_on_device == is_on_device);
    if alike().map(|net| net.lock().bytes).sum::<usize>() <= budget {
        return None;
    }
    let oldest = alike().min_by_key(|net| net.lock().plans.front().map_or(u64::MAX, |spare| spare.since))?;
    oldest.lock().remove(0)
}
