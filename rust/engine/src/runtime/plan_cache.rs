//! Keeps a net's compiled passes, within one budget for the whole process.
//!
//! A net always has its latest two plans of each kind of pass. Older ones are *spare*. Once the spare plans of all nets
//! outgrow the budget, the least recently used go, whichever net they belong to.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::compiled_pass::CompiledPass;
use super::lowered::Request;
use super::table::Table;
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

struct Spare {
    /// Boxed, since a queue keeps the capacity of its fullest time.
    compiled: Box<CompiledPass>,
    /// When it became spare.
    since: u64,
    /// Plans often share their constants, which then count only for the one that was used last.
    counts_constants: bool,
}

impl Spare {
    fn bytes(&self) -> usize {
        let constants = if self.counts_constants { self.compiled.executable.plan.constants_bytes } else { 0 };
        self.compiled.estimated_bytes() + constants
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
        let shares = |other: &CompiledPass| compiled.executable.shares_constants_with(&other.executable);
        self.plans.iter_mut().filter(|spare| shares(&spare.compiled)).for_each(|spare| spare.counts_constants = false);
        let counts_constants = !recent.iter().any(shares);
        self.plans.push_back(Spare {
            compiled: Box::new(compiled),
            since: CLOCK.fetch_add(1, Ordering::Relaxed),
            counts_constants,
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
            let position = spares.plans.iter().rposition(|spare| suits(&spare.compiled))?;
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
