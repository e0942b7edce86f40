//! A pass of a net as a list of nodes, each of which defines new values.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;

use super::{Formula, Op, Quantization, Reduction, Tensor, Term};
use crate::shape::{self, Shape};

/// An index into [`Graph::values`].
pub type ValueId = usize;

/// An index into a net's table of blobs, which has its parameters and hidden state too.
pub type BlobId = usize;

/// Something that outlasts a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Slot {
    Data(BlobId),
    Diff(BlobId),
    /// The weighted sum of the losses, which a run returns.
    Loss,
}

impl Slot {
    pub fn blob(self) -> Option<BlobId> {
        if let Self::Data(id) | Self::Diff(id) = self { Some(id) } else { None }
    }
}

/// A part of a plan that runs by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Default, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Stage {
    /// Work that depends only on stable values, such as reordering weights. It runs again when they change.
    Setup,
    #[default]
    Main,
    /// A backward pass that the caller may ask for after the forward pass has returned.
    Deferred,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Setup, Self::Main, Self::Deferred];
}

/// Work on a node's first output before it is stored, in the order of these fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    /// One number to add for each position along axis 1.
    pub bias: Option<ValueId>,
    /// A value of the output's shape and layout, to add.
    pub addend: Option<ValueId>,
    pub relu: bool,
    /// A value of the output's shape and layout. Where it is not positive, the output is 0.
    pub gate: Option<ValueId>,
}

impl Epilogue {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_at_most_a_bias(&self) -> bool {
        Self { bias: None, ..*self }.is_empty()
    }

    /// Whether it has an addend and nothing else.
    pub fn only_adds(&self) -> bool {
        self.addend.is_some() && Self { addend: None, ..*self }.is_empty()
    }
}

/// One operation and its operands.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<ValueId>,
    pub epilogue: Epilogue,
    pub outputs: Vec<ValueId>,
    pub stage: Stage,
    /// The layer that it came from.
    pub layer: Arc<str>,
}

impl Node {
    /// A copy that belongs to no layer.
    pub fn copy(from: ValueId, to: ValueId, stage: Stage) -> Self {
        let (op, epilogue) = (Op::Map(Formula::identity()), Epilogue::default());
        Self { op, inputs: vec![from], epilogue, outputs: vec![to], stage, layer: "".into() }
    }

    /// The parts as one step, which stores all their results but the hidden ones.
    pub fn fusion(parts: Vec<Self>, hidden: &[ValueId]) -> Self {
        let results = Vec::from_iter(parts.iter().flat_map(|part| part.outputs.iter().copied()));
        let inputs = parts.iter().flat_map(Self::operands).filter(|value| !results.contains(value)).unique().collect();
        let outputs = results.into_iter().filter(|value| !hidden.contains(value)).collect();
        let Self { stage, layer, .. } = Parts::of(&parts).main.clone();
        Self { op: Op::Fusion(parts), inputs, epilogue: Epilogue::default(), outputs, stage, layer }
    }

    /// The parts of a fusion, or else the node itself.
    pub fn all_parts(&self) -> &[Self] {
        if let Op::Fusion(parts) = &self.op { parts } else { std::slice::from_ref(self) }
    }

    /// The same by their roles.
    pub fn parts(&self) -> Parts<'_> {
        Parts::of(self.all_parts())
    }

    /// The results of parts that the step does not store.
    pub fn hidden(&self) -> impl Iterator<Item = ValueId> {
        self.all_parts().iter().flat_map(|part| &part.outputs).copied().filter(|value| !self.outputs.contains(value))
    }

    /// The first channel that a copy takes, if it does no more than take a range of them.
    pub fn first_channel<'a>(&self, tensor: impl Fn(ValueId) -> &'a Tensor) -> Option<usize> {
        let Op::Copy { offsets } = &self.op else { return None };
        let (whole, part) = (&tensor(self.inputs[0]).shape, &tensor(self.outputs[0]).shape);
        let first = usize::try_from(*offsets.get(1)?).ok().filter(|first| first + part[1] <= whole[1])?;
        let keeps = |axis: usize| axis == 1 || (offsets[axis] == 0 && whole[axis] == part[axis]);
        (self.epilogue.is_empty() && part[1] < whole[1] && (0..offsets.len()).all(keeps)).then_some(first)
    }

    /// Every value that the node reads.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        let Epilogue { bias, addend, gate, .. } = self.epilogue;
        self.inputs.iter().copied().chain([bias, addend, gate].into_iter().flatten())
    }

    /// Every value that the node reads or writes.
    pub fn values(&self) -> impl Iterator<Item = ValueId> {
        self.operands().chain(self.outputs.iter().copied())
    }

    pub fn operands_mut(&mut self) -> impl Iterator<Item = &mut ValueId> {
        let Epilogue { bias, addend, gate, .. } = &mut self.epilogue;
        self.inputs.iter_mut().chain([bias, addend, gate].into_iter().flatten())
    }

    /// Makes the node, and its parts, read one value in place of another.
    pub fn replace_operand(&mut self, old: ValueId, new: ValueId) {
        self.operands_mut().filter(|value| **value == old).for_each(|value| *value = new);
        if let Op::Fusion(parts) = &mut self.op {
            parts.iter_mut().for_each(|part| part.replace_operand(old, new));
        }
    }

    /// The one function that a map applies to its inputs, in their order, if it does no more.
    pub fn single_term(&self) -> Option<Term> {
        let Op::Map(formula) = &self.op else { return None };
        let term = *formula.terms.last()?;
        let in_order = !matches!(term, Term::Binary(_, a, b) if (a, b) != (0, 1));
        (in_order && *formula == Formula::of_inputs(self.inputs.len(), term)).then_some(term)
    }

    /// Whether the node does no more than sum its input along every axis but 1.
    pub fn sums_channels(&self, shape_of: impl Fn(ValueId) -> Shape) -> bool {
        matches!(&self.op, Op::Reduce { reduction: Reduction::Sum, formula, domain } if *formula == Formula::identity()
            && self.epilogue.is_empty()
            && shape_of(self.outputs[0]) == shape::per_channel(domain))
    }

    /// The image whose mean and variance the node gives, and those two.
    pub fn moments(&self) -> Option<[ValueId; 3]> {
        match (&self.op, &self.outputs[..]) {
            (Op::Moments, &[mean, variance]) => Some([self.inputs[0], mean, variance]),
            (Op::Convolve(_), &[image, mean, variance]) => Some([image, mean, variance]),
            _ => None,
        }
    }

    /// Whether the operand at this position is the filter of a two-dimensional convolution or of its input gradient.
    pub(crate) fn is_filter(&self, position: usize) -> bool {
        let (Op::Convolve(geometry) | Op::ConvolveInputGradient(geometry)) = &self.op else { return false };
        position == 1 && geometry.axes.len() == 2
    }

    /// A node with no epilogue, for the same layer and stage.
    pub fn sibling(&self, op: Op, inputs: Vec<ValueId>, output: ValueId) -> Self {
        let (stage, layer) = (self.stage, self.layer.clone());
        Self { op, inputs, epilogue: Epilogue::default(), outputs: vec![output], stage, layer }
    }
}

/// What a step does, in order.
#[derive(Clone, Copy)]
pub struct Parts<'a> {
    /// Before a depthwise convolution, the 1x1 convolution whose result it or its prologue reads.
    pub pointwise: Option<&'a Node>,
    /// The map that makes the main part's first input.
    pub prologue: Option<&'a Node>,
    pub main: &'a Node,
    /// The sums, the moments or the map of the main part's result.
    pub post_op: Option<&'a Node>,
    /// Beside an input's gradient, the filter's, and the map that makes that one's first input.
    pub filter_prologue: Option<&'a Node>,
    pub filter_gradient: Option<&'a Node>,
}

impl<'a> Parts<'a> {
    fn of(parts: &'a [Node]) -> Self {
        let convolves = |part: &Node| matches!(part.op, Op::Convolve(_));
        let (pointwise, parts) = parts.split_at(usize::from(convolves(&parts[0]) && parts[1..].iter().any(convolves)));
        let has_prologue = parts.len() > 1 && matches!(parts[0].op, Op::Map(_));
        let (before, rest) = parts.split_at(usize::from(has_prologue));
        let (main, after) = (&rest[0], &rest[1..]);
        let post_op = after.first().filter(|next| main.outputs.iter().any(|result| next.inputs.contains(result)));
        let mut others = after[post_op.iter().count()..].iter();
        let filter_gradient = others.next_back();
        Self {
            pointwise: pointwise.first(),
            prologue: before.first(),
            main,
            post_op,
            filter_prologue: others.next(),
            filter_gradient,
        }
    }

    /// See [`Node::moments`].
    pub fn moments(self) -> Option<[ValueId; 3]> {
        self.main.moments().or_else(|| self.post_op?.moments())
    }
}

/// Whose memory a value lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Home {
    pub owner: ValueId,
    /// For a view, where it starts among the owner's channels.
    pub first_channel: Option<usize>,
}

/// What a slot holds when the pass begins.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub slot: Slot,
    pub value: ValueId,
    /// It seldom changes between runs, so what is derived from it is worth keeping.
    pub stable: bool,
}

/// What a slot holds when a stage ends. Only the number of elements matters, not the shape.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub slot: Slot,
    pub value: ValueId,
    pub stage: Stage,
}

/// By name, the layers that can run in int8, each with the quantisation of its input.
pub type Calibration = BTreeMap<String, Quantization>;

/// Nodes in an order in which they can run.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub values: Vec<Tensor>,
    pub nodes: Vec<Node>,
    pub sources: Vec<Source>,
    pub outputs: Vec<Output>,
    pub calibration: Arc<Calibration>,
}

impl Graph {
    pub fn add_value(&mut self, tensor: Tensor) -> ValueId {
        self.values.push(tensor);
        self.values.len() - 1
    }

    /// Appends a [sibling](Node::sibling) of a node, and returns its result.
    pub fn emit(&mut self, beside: &Node, op: Op, inputs: Vec<ValueId>, result: Tensor) -> ValueId {
        let result = self.add_value(result);
        self.nodes.push(beside.sibling(op, inputs, result));
        result
    }

    /// For each value, the node that defines it.
    pub fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|&value| producers[value] = Some(index));
        }
        producers
    }

    /// For each value, the nodes that read it, once for each use.
    pub fn readers(&self) -> Vec<Vec<usize>> {
        let mut readers = vec![Vec::new(); self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.operands().for_each(|value| readers[value].push(index));
        }
        readers
    }

    /// For each value, whether a slot is to hold it.
    pub fn kept(&self) -> Vec<bool> {
        let mut kept = vec![false; self.values.len()];
        self.outputs.iter().for_each(|output| kept[output.value] = true);
        kept
    }

    /// For each value, whether it is a stable source that this pass does not overwrite.
    pub fn stable_sources(&self) -> Vec<bool> {
        let written: HashSet<Slot> = self.outputs.iter().map(|output| output.slot).collect();
        let mut stable = vec![false; self.values.len()];
        for source in &self.sources {
            stable[source.value] = source.stable && !written.contains(&source.slot);
        }
        stable
    }

    /// For each value, whether it comes from stable sources alone, through nodes that may run ahead of the pass.
    pub fn stable_values(&self, may_run_ahead: impl Fn(&Node) -> bool) -> Vec<bool> {
        let mut stable = self.stable_sources();
        for node in &self.nodes {
            let is_stable =
                !node.inputs.is_empty() && node.operands().all(|value| stable[value]) && may_run_ahead(node);
            node.outputs.iter().for_each(|&value| stable[value] = is_stable);
        }
        stable
    }

    /// For each value, the one that owns its memory: what it reshapes or is a view of, at any remove.
    pub fn owners(&self) -> Vec<ValueId> {
        self.homes().into_iter().map(|home| home.owner).collect()
    }

    /// For each value, its owner and its place there.
    pub fn homes(&self) -> Vec<Home> {
        let mut homes = Vec::from_iter((0..self.values.len()).map(|owner| Home { owner, first_channel: None }));
        let view = |whole: Home, first| Home { first_channel: Some(whole.first_channel.unwrap_or(0) + first), ..whole };
        for node in self.nodes.iter().rev().filter(|node| node.op == Op::Join) {
            let mut first = 0;
            for &part in &node.inputs {
                homes[part] = view(homes[node.outputs[0]], first);
                first += self.values[part].shape[1];
            }
        }
        for node in &self.nodes {
            match node.op {
                Op::Reshape => homes[node.outputs[0]] = homes[node.inputs[0]],
                Op::Slice { first } => homes[node.outputs[0]] = view(homes[node.inputs[0]], first),
                _ => {}
            }
        }
        homes
    }
}
