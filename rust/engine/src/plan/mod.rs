//! Plans: graphs made fast by small passes, with every value given a place in memory.
//!
//! A plan is a pure function of a graph and a [`Target`], so a GPU's plans can be printed and tested without one.

mod affine;
mod arena;
mod chains;
mod constants;
mod display;
mod elements;
mod epilogue;
mod inline;
mod layout;
mod lrn_pooling;
mod moments;
mod padding;
mod parts;
mod pooled;
mod prune;
mod siblings;
mod slots;
mod streams;
mod target;
mod thin_inputs;

use std::ops::Range;

pub use crate::ir::Stage;
use crate::ir::{DType, Graph, Node, Op, Slot, Tensor, ValueId};
use crate::{Result, ensure, ir::claim_for_nodes, shape};
pub use chains::MAX_CHAIN;
pub(crate) use prune::prune;
pub use target::{DepthFirst, Limits, Microbatch, Rewrites, Target};

/// Where a value lives. Offsets are in bytes, and multiples of [`ALIGNMENT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// No step touches it.
    Nowhere,
    /// In the slot with this index in [`Plan::slots`].
    Slot(usize),
    Arena(usize),
    Constants(usize),
    /// A filter that is read only to be packed. The set-up stage leaves out the step that gives the value with this id;
    /// the backend runs it, into memory of its own, when it needs to pack.
    OnDemand(ValueId),
    /// In one f32 that the backend provides, and returns from the run.
    Loss,
}

/// The alignment of values within the arena and the constants.
pub const ALIGNMENT: usize = 256;

#[derive(Clone, Debug)]
pub struct Value {
    pub tensor: Tensor,
    pub location: Location,
    /// It changes only before or during the set-up stage.
    pub stable: bool,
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

/// Steps for a backend to run.
#[derive(Clone, Debug)]
pub struct Plan {
    pub values: Vec<Value>,
    /// Ordered by stage.
    pub steps: Vec<Step>,
    /// Runs of steps that may be interleaved. Only the next step reads each one's output, and the last one's overlaps no
    /// operand of any.
    pub chains: Vec<Range<usize>>,
    pub slots: Vec<SlotUse>,
    pub arena_bytes: usize,
    pub constants_bytes: usize,
}

impl Plan {
    /// Plans the computation of the graph's outputs.
    pub fn new(mut graph: Graph, target: &Target) -> Result<Self> {
        let _room = claim_for_nodes(3 * graph.values.len())?;
        prune(&mut graph);
        let mut graph = moments::expand(graph, target.takes_moments)?;
        if target.rewrites.split_strided_1x1 {
            pooled::select_pixels(&mut graph);
        }
        if target.rewrites.merge_1x1_gradients {
            siblings::merge_gradients(&mut graph);
            prune(&mut graph);
        }
        if target.rewrites.pool_gradients {
            pooled::hoist_before_gradients(&mut graph);
            pooled::sum_before_gradients(&mut graph);
        }
        prune(&mut graph);
        if target.rewrites.fold_batch_norm {
            affine::fold_into_convolutions(&mut graph);
        }
        if target.rewrites.space_to_depth {
            thin_inputs::widen(&mut graph, target.takes_convolve_planes);
        }
        padding::pad_channels(&mut graph, target.channel_multiple);
        prune(&mut graph);
        // A reduction gets its epilogue only after the merging, which could not join it with another otherwise.
        let is_reduction = |op: &Op| matches!(op, Op::Reduce { .. });
        epilogue::fuse(&mut graph, target, |op| !(target.takes_joint_reductions && is_reduction(op)));
        if target.rewrites.fuse_elementwise {
            inline::merge_formulas(&mut graph, target);
            prune(&mut graph);
            epilogue::fuse(&mut graph, target, is_reduction);
            inline::join_statistics(&mut graph, target.limits);
        }
        for node in &graph.nodes {
            for &value in &node.outputs {
                shape::check(&graph.values[value].shape)
                    .map_err(|error| error.within(format!("layer '{}'", node.layer)))?;
            }
        }
        layout::choose(&mut graph, target);
        if let Some(microbatch) = target.microbatch {
            parts::cut(&mut graph, microbatch)?;
        }
        if target.argmax_dtype == DType::U8 {
            elements::narrow_argmax(&mut graph);
        }
        if target.image_dtype != DType::F32 {
            elements::narrow_images(&mut graph, target.image_dtype);
        }
        moments::fuse(&mut graph);
        lrn_pooling::join(&mut graph, target.takes_lrn_pool);
        let (mut plan, owners) = slots::bind(graph);
        constants::place(&mut plan, &owners, target);
        plan.chains = target.depth_first.map_or_else(Vec::new, |depth_first| chains::find(&plan, &owners, depth_first));
        let order = streams::assign(&mut plan, &owners, target.streams);
        arena::lay_out(&mut plan, &owners, order);
        plan.check_allocations(target.limits.allocation_bytes)?;
        Ok(plan)
    }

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

    /// The indices of a stage's steps.
    pub fn stage(&self, stage: Stage) -> Range<usize> {
        self.steps.partition_point(|step| step.node.stage < stage)
            ..self.steps.partition_point(|step| step.node.stage <= stage)
    }

    pub fn tensor(&self, value: ValueId) -> &Tensor {
        &self.values[value].tensor
    }

    /// Whether the stage writes [`Location::Loss`].
    pub fn writes_loss(&self, stage: Stage) -> bool {
        let is_loss = |&value: &ValueId| self.values[value].location == Location::Loss;
        self.steps[self.stage(stage)].iter().any(|step| step.node.outputs.iter().any(is_loss))
    }
}
