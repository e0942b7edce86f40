//! Work that starts while a plan is still running, as soon as the plan has finished with the slots that it needs.
//!
//! The plan stays one graph. It only gains events, which streams outside the graph wait for.

use std::cell::RefCell;
use std::collections::HashMap;

use ferrocaffe_engine::plan::{Plan, Stage};
use ferrocaffe_engine::solver::{Bucket, last_uses};
use ferrocaffe_engine::{Address, Bindings, Result};

use crate::driver::{Context, Event, Stream};

/// A bucket's memory, which may be used after the events.
pub(crate) struct BucketMemory<'a> {
    pub events: Vec<&'a Event>,
    /// Addresses with their numbers of elements.
    pub parts: Vec<(Address, usize)>,
}

/// The all-reduce of the buckets. It has finished with their memory when it returns.
pub(crate) type Work = Box<dyn FnOnce(&[BucketMemory<'_>]) -> Result<()>>;

thread_local! {
    static OFFERED: RefCell<Option<(Vec<Bucket>, Work)>> = const { RefCell::new(None) };
}

/// Runs a pass, in which a plan that writes all the buckets does the work. Also returns whether one did.
pub(crate) fn offer(buckets: &[Bucket], work: Work, pass: &dyn Fn() -> Result<f32>) -> Result<(f32, bool)> {
    OFFERED.set(Some((buckets.to_vec(), work)));
    let loss = pass();
    let was_taken = OFFERED.take().is_none();
    Ok((loss?, was_taken))
}

/// A bucket in one plan.
struct PlannedBucket {
    /// Indices into the plan's slots.
    slots: Vec<usize>,
    /// The steps after which the plan has finished with them.
    last_steps: Vec<usize>,
}

/// The events by which one plan tells that buckets are ready.
#[derive(Default)]
pub(crate) struct BucketEvents {
    buckets: Vec<PlannedBucket>,
    /// By step. None is ever removed, since a captured graph may hold it.
    events: HashMap<usize, Event>,
}

impl BucketEvents {
    /// Takes the work on offer, if it suits this stage. Also returns whether the stage must be captured again.
    pub fn accept(&mut self, plan: &Plan, stage: Stage, context: Context) -> Result<(Option<Work>, bool)> {
        let slots = OFFERED.with_borrow(|offered| {
            let (buckets, _) = offered.as_ref().filter(|_| stage == Stage::Main)?;
            let is_known = |(bucket, PlannedBucket { slots, .. }): (&Bucket, &PlannedBucket)| {
                bucket.0.iter().map(|(slot, _)| *slot).eq(slots.iter().map(|&index| plan.slots[index].slot))
            };
            if buckets.len() == self.buckets.len() && buckets.iter().zip(&self.buckets).all(is_known) {
                return Some(Vec::new());
            }
            buckets.iter().map(|bucket| bucket.slots_in(plan)).collect()
        });
        let Some(slots) = slots else { return Ok((None, false)) };
        let is_new = !slots.is_empty();
        if is_new {
            let planned = |slots: Vec<usize>| PlannedBucket { last_steps: last_uses(plan, &slots), slots };
            let buckets: Vec<_> = slots.into_iter().map(planned).collect();
            for PlannedBucket { last_steps: steps, .. } in &buckets {
                log::debug!("A bucket is ready after the steps {steps:?} of {:?}", plan.stage(stage));
                for &step in steps {
                    self.events.entry(step).or_insert(Event::new(context)?);
                }
            }
            self.buckets = buckets;
        }
        Ok((OFFERED.take().map(|(_, work)| work), is_new))
    }

    /// Records the step's event, if it has one, after the step.
    pub fn mark(&self, step: usize, stream: &Stream) -> Result<()> {
        self.events.get(&step).map_or(Ok(()), |event| stream.record_external(event))
    }

    /// Does the work, once the stage has been enqueued.
    pub fn serve(&self, work: Work, plan: &Plan, bindings: &Bindings) -> Result<()> {
        let bucket = |PlannedBucket { slots, last_steps }: &PlannedBucket| BucketMemory {
            events: last_steps.iter().map(|step| &self.events[step]).collect(),
            parts: slots.iter().map(|&slot| (bindings.slots[slot].raw(), plan.slots[slot].count)).collect(),
        };
        work(&self.buckets.iter().map(bucket).collect::<Vec<_>>())
    }
}
