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
mod thin_inputs;

use std::ops::Range;

pub use crate::ir::Stage;
use crate::ir::{Convolution, Graph, Layout, Lrn, Node, Op, Pooling, Slot, Tensor, ValueId};
use crate::{Precision, Result, ir::claim_for_nodes, shape};
pub use chains::{Chaining, MAX_CHAIN};
pub use parts::Parting;
pub(crate) use prune::prune;

/// What a backend wants of its plans.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// Whether to merge elementwise nodes, and to fold fixed factors and offsets into convolutions.
    pub inline: bool,
    /// Whether a short formula is evaluated by each of its readers instead of stored: for where memory is the limit.
    pub recomputes: bool,
    /// Whether reductions over the same values become one step with several outputs.
    pub joins_reductions: bool,
    /// Whether [`Op::Moments`] is a step, or a part of a convolution's, instead of sums.
    pub has_moments: bool,
    /// Whether a strided convolution with a 1x1 window is split into pooling and a convolution without a stride.
    pub selects_pixels: bool,
    /// Whether the gradients of pointwise convolutions of one image are taken together.
    pub merges_siblings: bool,
    /// Whether a convolution over very few channels is rewritten with [`Op::Repack`].
    pub widens_thin_inputs: bool,
    /// Whether such a convolution becomes [`Op::ConvolvePlanes`] instead, in TF32 and with no filter gradient.
    pub convolves_planes: fn(&Convolution) -> bool,
    /// Whether LRN and the pooling after it become [`Op::LrnPool`], and their gradients [`Op::LrnPoolGradient`].
    pub joins_lrn_and_pooling: fn(&Lrn, &Pooling) -> bool,
    /// Whether an operation takes any epilogue. The bias of a convolution or matrix product is there regardless.
    pub takes_epilogue: fn(&Op) -> bool,
    /// The layout of the images of two-dimensional convolution, pooling and LRN.
    pub image_layout: Layout,
    /// The layout of the filters of two-dimensional convolution.
    pub filter_layout: Layout,
    /// Whether two-dimensional convolutions keep stable filters in a form of their own; see [`Location::OnDemand`].
    pub packs_filters: bool,
    /// The channels of ungrouped two-dimensional convolutions are padded with zeros to a multiple of this.
    pub channel_multiple: usize,
    /// Whether the argmax of small pooling windows are bytes.
    pub byte_argmax: bool,
    /// Whether two-dimensional convolutions work on bf16. Formulas, copies, pooling and LRN then meet either type in
    /// any operand; all other operations see only f32.
    pub bf16_images: bool,
    /// Which steps form [`Plan::chains`], if any do.
    pub chaining: Option<Chaining>,
    /// When a batch is taken in parts, if ever.
    pub parting: Option<Parting>,
    /// How many steps may run side by side.
    pub streams: usize,
}

impl Target {
    /// Leaves the graph as the layers wrote it.
    pub const UNFUSED: Self = Self {
        inline: false,
        recomputes: false,
        joins_reductions: false,
        has_moments: false,
        selects_pixels: false,
        merges_siblings: false,
        widens_thin_inputs: false,
        convolves_planes: |_| false,
        joins_lrn_and_pooling: |_, _| false,
        takes_epilogue: |_| false,
        image_layout: Layout::RowMajor,
        filter_layout: Layout::RowMajor,
        packs_filters: false,
        channel_multiple: 1,
        byte_argmax: false,
        bf16_images: false,
        chaining: None,
        parting: None,
        streams: 1,
    };

    /// This target for a precision that its backend has granted.
    pub fn at(self, precision: Precision) -> Self {
        match precision {
            Precision::Tf32 => self,
            Precision::Fp32 => Self { convolves_planes: |_| false, ..self },
            // Alignment is in bytes, and the elements are half as large.
            Precision::Bf16 => {
                Self { bf16_images: true, channel_multiple: 2 * self.channel_multiple, ..self.at(Precision::Fp32) }
            }
        }
    }
}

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
        let mut graph = moments::expand(graph, target.has_moments)?;
        if target.selects_pixels {
            pooled::select_pixels(&mut graph);
        }
        if target.merges_siblings {
            siblings::merge_gradients(&mut graph);
            prune(&mut graph);
        }
        if target.inline {
            pooled::hoist_before_gradients(&mut graph);
            pooled::sum_before_gradients(&mut graph);
        }
        prune(&mut graph);
        if target.inline {
            affine::fold_into_convolutions(&mut graph);
        }
        if target.widens_thin_inputs {
            thin_inputs::widen(&mut graph, target.convolves_planes);
        }
        padding::pad_channels(&mut graph, target.channel_multiple);
        prune(&mut graph);
        // A reduction gets its epilogue only after the merging, which could not join it with another otherwise.
        let is_reduction = |op: &Op| matches!(op, Op::Reduce { .. });
        epilogue::fuse(&mut graph, target, |op| !(target.joins_reductions && is_reduction(op)));
        if target.inline {
            inline::merge_formulas(&mut graph, target);
            prune(&mut graph);
            epilogue::fuse(&mut graph, target, is_reduction);
            inline::join_statistics(&mut graph);
        }
        for node in &graph.nodes {
            for &value in &node.outputs {
                shape::check(&graph.values[value].shape)
                    .map_err(|error| error.within(format!("layer '{}'", node.layer)))?;
            }
        }
        layout::choose(&mut graph, target);
        if let Some(parting) = target.parting {
            parts::cut(&mut graph, parting)?;
        }
        if target.byte_argmax {
            elements::narrow_argmax(&mut graph);
        }
        if target.bf16_images {
            elements::narrow_images(&mut graph);
        }
        moments::fuse(&mut graph);
        lrn_pooling::join(&mut graph, target.joins_lrn_and_pooling);
        let (mut plan, owners) = slots::bind(graph);
        constants::place(&mut plan, &owners, target);
        plan.chains = target.chaining.map_or_else(Vec::new, |chaining| chains::find(&plan, &owners, chaining));
        let order = streams::assign(&mut plan, &owners, target.streams);
        arena::lay_out(&mut plan, &owners, order);
        Ok(plan)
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
