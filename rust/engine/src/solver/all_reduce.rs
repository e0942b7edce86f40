//! Data-parallel training: solvers with equal weights average their gradients before each update.

use std::ops::Range;

use itertools::Itertools;

use super::Solver;
use crate::ir::Slot;
use crate::memory::try_zeros;
use crate::plan::{Plan, Stage};
use crate::{Net, Param, Result, Storage};

/// In elements. The last bucket overlaps no computation, so it is small. Each earlier one may be four times as large.
const SMALLEST_BUCKET: usize = 1 << 18;
const LARGEST_BUCKET: usize = 1 << 23;

/// Values that travel in one message.
#[derive(Clone)]
pub struct Bucket(pub Vec<(Slot, Storage)>);

impl Bucket {
    /// The number of elements.
    pub fn count(&self) -> usize {
        self.0.iter().map(|(_, values)| values.len()).sum()
    }

    /// Its indices in the plan's `slots`, if the plan's main stage writes them all.
    pub fn slots_in(&self, plan: &Plan) -> Option<Vec<usize>> {
        let written = |slot| plan.slots.iter().position(|used| used.slot == slot && used.written == Some(Stage::Main));
        self.0.iter().map(|(slot, _)| written(*slot)).collect()
    }
}

/// For each stream that writes or reads any of these slots, its last step of the main stage that does.
pub fn last_uses(plan: &Plan, slots: &[usize]) -> Vec<usize> {
    let is_listed = |value: usize| plan.values[value].location.slot().is_some_and(|slot| slots.contains(&slot));
    let uses = plan.stage(Stage::Main).rev().filter(|&index| plan.steps[index].node.values().any(is_listed));
    uses.unique_by(|&index| plan.steps[index].stream).collect()
}

/// One rank's end of an all-reduce. All ranks make the same calls, with buckets of the same sizes.
pub trait AllReduce: Send {
    /// Replaces each value by its mean over all solvers.
    fn average(&mut self, buckets: &[Bucket]) -> Result<()>;

    /// Runs a pass and averages what it wrote. The pass is one plan, which finishes the buckets roughly in their order,
    /// so the first may be on their way while it works on the rest.
    fn average_during(&mut self, pass: &dyn Fn() -> Result<f32>, buckets: &[Bucket]) -> Result<f32> {
        let loss = pass()?;
        self.average(buckets).map(|()| loss)
    }
}

/// An all-reduce by way of host memory. The function replaces all values, laid end to end, by their means.
pub struct HostAllReduce<F>(pub F);

impl<F: FnMut(&mut [f32]) -> Result<()> + Send> AllReduce for HostAllReduce<F> {
    fn average(&mut self, buckets: &[Bucket]) -> Result<()> {
        let mut count = 0;
        let place = |(_, values): &(Slot, Storage)| {
            count += values.len();
            (values.clone(), count - values.len()..count)
        };
        let parts: Vec<(Storage, Range<usize>)> = buckets.iter().flat_map(|bucket| &bucket.0).map(place).collect();
        let mut all = try_zeros(count)?;
        parts.iter().try_for_each(|(values, range)| values.read(|own| all[range.clone()].copy_from_slice(own)))?;
        (self.0)(&mut all)?;
        parts.into_iter().try_for_each(|(values, range)| values.set(&all[range]))
    }
}

/// Averages one solver's gradients with its group's, in buckets.
pub(super) struct Reducer {
    all_reduce: Box<dyn AllReduce>,
    /// Known after the first pass.
    buckets: Option<Vec<Bucket>>,
}

impl Reducer {
    /// Runs the last pass of an iteration, and averages the gradients and the statistics.
    pub fn pass(&mut self, net: &Net) -> Result<f32> {
        if let Some(buckets) = &self.buckets
            && runs_as_one_plan(net)
        {
            return self.all_reduce.average_during(&|| net.gradients_for_update(), buckets);
        }
        let version = |param: &Param| param.blob.data().version();
        let before: Vec<u64> = net.params().iter().map(version).collect();
        let loss = net.gradients_for_update()?;
        // Statistics, such as BatchNorm's, are the parameters that a pass changes by itself.
        let changed = net.params().iter().zip(before).filter(|&(param, before)| version(param) != before);
        let statistics = changed.map(|(param, _)| param).filter(|param| param.lr_mult == 0.0);
        self.all_reduce.average(self.buckets.get_or_insert_with(|| buckets(net, statistics))).map(|()| loss)
    }
}

/// Only then is a gradient final once it is written: a later plan could add to it.
fn runs_as_one_plan(net: &Net) -> bool {
    !net.runs_by_layer() && !net.layers().iter().any(|layer| layer.is_on_host() && !layer.bottoms.is_empty())
}

/// The buckets, in the order that a pass finishes them. They depend on the net alone, so all ranks agree.
fn buckets<'a>(net: &Net, statistics: impl Iterator<Item = &'a Param>) -> Vec<Bucket> {
    let mut learns = vec![false; net.params().len()];
    for layer in net.layers().iter().filter(|layer| layer.needs_backward) {
        for (position, &index) in layer.param_indices.iter().enumerate() {
            learns[index] |= layer.param_needs_diff(position);
        }
    }
    let mut buckets = Vec::new();
    let mut current = Bucket(Vec::new());
    let mut limit = SMALLEST_BUCKET;
    for (param, _) in net.params().iter().zip(learns).filter(|(param, learns)| *learns && param.blob.count() > 0) {
        if !current.0.is_empty() && current.count() + param.blob.count() > limit {
            buckets.push(std::mem::replace(&mut current, Bucket(Vec::new())));
            limit = LARGEST_BUCKET.min(4 * limit);
        }
        current.0.push((Slot::Diff(param.id), param.blob.diff()));
    }
    buckets.extend([current, Bucket(statistics.map(|param| (Slot::Data(param.id), param.blob.data())).collect())]);
    buckets.into_iter().rev().filter(|bucket| bucket.count() > 0).collect()
}

impl Solver {
    /// Gives every rank of a group of `size` the weights of rank 0, up to rounding. All ranks must call it.
    pub fn broadcast_weights(&self, all_reduce: &mut dyn AllReduce, rank: usize, size: usize) -> Result<()> {
        let _guard = self.0.call_lock.lock();
        for param in self.net().params().iter().filter(|param| param.blob.count() > 0) {
            // The mean of these is rank 0's values. A copy travels, so that a failure leaves the weights alone.
            let share = Storage::new(param.blob.count());
            if rank == 0 {
                share.copy_from(&param.blob.data())?;
                share.write(|values| values.iter_mut().for_each(|value| *value *= size as f32))?;
            }
            all_reduce.average(&[Bucket(vec![(Slot::Data(param.id), share.clone())])])?;
            param.blob.data().copy_from(&share)?;
        }
        Ok(())
    }

    /// From now on every iteration averages with the group's other solvers, whose weights, history and iteration
    /// must equal this one's. `None` leaves the group.
    pub fn set_all_reduce(&self, all_reduce: Option<Box<dyn AllReduce>>) {
        let _guard = self.0.call_lock.lock();
        *self.0.reducer.lock() = all_reduce.map(|all_reduce| Reducer { all_reduce, buckets: None });
    }
}
