//! Plans: the steps that the passes make of a graph, with every value given a place in memory.
//!
//! A plan is a pure function of a graph and a [`Target`], so a GPU's plans can be printed and tested without one.

mod display;
mod legality;
mod target;
mod verify;

use std::ops::{Deref, Range};

pub use crate::ir::Stage;
use crate::ir::{DType, Graph, Node, Slot, Tensor, ValueId};
use crate::{Result, ensure, ir::claim_for_nodes, passes};
pub(crate) use legality::{Layouts, Legality, can_narrow};
pub use target::{DepthFirst, Fuses, Fusions, Limits, Microbatch, Rewrites, Target};

/// Where a value lives. Offsets are in bytes and, but for a view's, multiples of [`ALIGNMENT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// No step touches it.
    Nowhere,
    /// In the slot with this index in [`PlanData::slots`].
    Slot(usize),
    Arena(usize),
    Constants(usize),
    /// A filter that is read only to be packed. The set-up stage leaves out the step that gives the value with this id;
    /// the backend runs it, into memory of its own, when it needs to pack.
    OnDemand(ValueId),
    /// In one f32 that the backend provides, and returns from the run.
    Loss,
}

impl Location {
    /// The index in [`PlanData::slots`], if it is in one.
    pub fn slot(self) -> Option<usize> {
        if let Self::Slot(index) = self { Some(index) } else { None }
    }
}

/// The alignment of values within the arena and the constants.
pub const ALIGNMENT: usize = 256;

/// A view, and the value that it is a part of, have a multiple of so many channels, and it starts at one.
pub const VIEW_CHANNELS: usize = 8;

/// The most steps in a chain. Threads compute the rows between their shares twice, and each step adds to those.
pub const MAX_CHAIN: usize = 4;

#[derive(Clone, Debug)]
pub struct Value {
    pub tensor: Tensor,
    pub location: Location,
    /// It changes only before or during the set-up stage.
    pub stable: bool,
    /// For a view, where it starts among the channels of the value that owns its memory.
    pub first_channel: Option<usize>,
}

impl Value {
    /// Which of its owner's channels it has. A value that is no view has any.
    pub(crate) fn channels(&self) -> Range<usize> {
        self.first_channel.map_or(0..usize::MAX, |first| first..first + self.tensor.shape[1])
    }

    /// Whether it shares an element with another value of the same owner.
    pub(crate) fn meets(&self, other: &Self) -> bool {
        self.channels().start < other.channels().end && other.channels().start < self.channels().end
    }
}

/// A node, and what it waits for. Running the steps in order, one at a time, is always right.
#[derive(Clone, Debug)]
pub struct Step {
    pub node: Node,
    /// Steps of one stream run in order.
    pub stream: usize,
    /// Earlier steps of this stage, on other streams, that must have finished.
    pub waits: Vec<usize>,
}

/// A slot that a plan uses.
#[derive(Clone, Copy, Debug)]
pub struct SlotUse {
    pub slot: Slot,
    /// The number of elements.
    pub count: usize,
    /// By stage, whether what the slot held before the stage is read.
    pub read: [bool; 3],
    /// The stage that replaces all its elements, if any.
    pub written: Option<Stage>,
}

/// Steps for a backend to run. It has passed the verifier and cannot be changed, so unsafe kernels may trust it.
#[derive(Clone, Debug)]
pub struct Plan(PlanData);

/// What a [`Plan`] holds, and what the last passes work on.
#[derive(Clone, Debug, Default)]
pub struct PlanData {
    pub values: Vec<Value>,
    /// Ordered by stage.
    pub steps: Vec<Step>,
    /// Runs of steps that may run depth-first, interleaved. Only the next step reads each one's output, and the last
    /// one's overlaps no operand of any.
    pub chains: Vec<Range<usize>>,
    pub slots: Vec<SlotUse>,
    pub arena_bytes: usize,
    pub constants_bytes: usize,
}

impl Plan {
    /// Plans the computation of the graph's outputs.
    pub fn new(graph: Graph, target: &Target) -> Result<Self> {
        let _room = claim_for_nodes(3 * graph.values.len())?;
        let (plan, owners) = passes::run(passes::PASSES, graph, target, &passes::Options::from_environment()?)?;
        plan.verify(&owners, target).map_err(|error| error.within("the plan is invalid"))?;
        plan.check_allocations(target.limits.allocation_bytes)?;
        Ok(Self(plan))
    }
}

impl Deref for Plan {
    type Target = PlanData;

    fn deref(&self) -> &PlanData {
        &self.0
    }
}

impl PlanData {
    fn check_allocations(&self, limit: usize) -> Result<()> {
        let blobs = self.slots.iter().map(|used| ("a blob", used.count * DType::F32.bytes()));
        let shared = [("the values between layers", self.arena_bytes), ("the prepared weights", self.constants_bytes)];
        for (what, bytes) in blobs.chain(shared) {
            ensure!(
                bytes <= limit,
                OutOfMemory,
                "{what} would take {bytes} bytes in one buffer, but the device allows at most {limit}"
            );
        }
        Ok(())
    }

    /// How much of the arena is touched if the chains run depth-first, and so store no image between their steps.
    pub(crate) fn touched_arena_bytes(&self) -> usize {
        let passes_on = |index: usize| self.chains.iter().any(|chain| (chain.start..chain.end - 1).contains(&index));
        let storing = self.steps.iter().enumerate().filter(|&(index, _)| !passes_on(index));
        let range = |&value: &ValueId| match self.values[value].location {
            Location::Arena(offset) => Some(offset..offset + self.tensor(value).bytes()),
            _ => None,
        };
        let mut ranges = Vec::from_iter(storing.flat_map(|(_, step)| &step.node.outputs).filter_map(range));
        ranges.sort_unstable_by_key(|range| range.start);
        let (mut bytes, mut end) = (0, 0);
        for range in ranges {
            bytes += range.end.saturating_sub(range.start.max(end));
            end = end.max(range.end);
        }
        bytes
    }

    /// The indices of a stage's steps.
    pub fn stage(&self, stage: Stage) -> Range<usize> {
        self.steps.partition_point(|step| step.node.stage < stage)
            ..self.steps.partition_point(|step| step.node.stage <= stage)
    }

    /// The indices of the slots that hold stable values, perhaps with repetitions.
    pub(crate) fn stable_slots(&self) -> impl Iterator<Item = usize> {
        self.values.iter().filter(|value| value.stable).filter_map(|value| value.location.slot())
    }

    pub fn tensor(&self, value: ValueId) -> &Tensor {
        &self.values[value].tensor
    }
}
