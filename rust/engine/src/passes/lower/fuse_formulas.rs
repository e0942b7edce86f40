//! Lets convolutions and pooling evaluate the formulas beside them, so that an image crosses memory less often.
//!
//! A *prologue* is a map that a step applies as it loads its image. A *post-op* reads its result before that
//! leaves the chip: sums over each channel, or after the gradient of pooling any map.

use crate::ir::{DType, Formula, Graph, Layout, Node, Op, Reduction, Tensor, Term, ValueId};
use crate::plan::{Fuses, Fusions, Target};
use crate::shape;

/// The most readers that each compute a value again.
const MAX_REPEATS: usize = 3;

pub fn run(graph: &mut Graph, target: &Target) {
    let Some(rules) = target.fusions else { return };
    let mut fuser = Fuser {
        rules,
        producers: graph.producers(),
        readers: graph.readers(),
        kept: graph.kept(),
        steps: std::mem::take(&mut graph.nodes).into_iter().map(|node| Some(Step::of(node))).collect(),
        graph,
    };
    let steps = 0..fuser.steps.len();
    steps.clone().for_each(|index| fuser.repeat_pool_gradient(index));
    steps.clone().for_each(|index| fuser.take_sums(index));
    steps.clone().for_each(|index| fuser.take_filter_gradient(index));
    steps.for_each(|index| fuser.take_prologue(index));
    graph.nodes = fuser.steps.into_iter().flatten().map(Step::into_node).collect();
}

/// How many inputs of a formula are images like this one, if all others are numbers for each channel.
fn images(values: &[Tensor], node: &Node, formula: &Formula, image: ValueId) -> Option<usize> {
    let image = &values[image];
    let is_number = |tensor: &Tensor| {
        tensor.dtype == DType::F32 && (tensor.count() == 1 || tensor.shape == shape::per_channel(&image.shape))
    };
    let inputs = || node.inputs.iter().map(|&value| &values[value]);
    let images = inputs().filter(|input| input.is_like(image)).count();
    let numbers = inputs().filter(|input| is_number(input)).count();
    let constants = formula.terms.iter().filter(|term| matches!(term, Term::Constant(_))).count();
    let suits = images + numbers == node.inputs.len()
        && numbers <= Fusions::MAX_CHANNEL_INPUTS
        && constants <= Fusions::MAX_CONSTANTS
        && formula.coordinate_axes().next().is_none()
        && formula.is_cheap();
    suits.then_some(images)
}

/// Whether the node is a map that makes one image like this, of up to so many others.
pub(super) fn is_image_map(values: &[Tensor], node: &Node, image: ValueId, most: usize) -> bool {
    let (Op::Map(formula), &[output]) = (&node.op, &node.outputs[..]) else { return false };
    values[output].is_like(&values[image])
        && images(values, node, formula, image).is_some_and(|images| (1..=most).contains(&images))
}

/// See [`crate::ir::Parts`].
struct Step {
    prologue: Option<Node>,
    main: Node,
    post_op: Option<Node>,
    filter_prologue: Option<Node>,
    filter_gradient: Option<Node>,
    /// The results of parts that no other step reads.
    hidden: Vec<ValueId>,
}

/// The part of a step that loads an image.
#[derive(Clone, Copy, PartialEq)]
enum Loader {
    Main,
    FilterGradient,
}

impl Step {
    fn of(main: Node) -> Self {
        Self { prologue: None, main, post_op: None, filter_prologue: None, filter_gradient: None, hidden: Vec::new() }
    }

    fn is_plain(&self) -> bool {
        self.prologue.is_none() && self.post_op.is_none() && self.filter_gradient.is_none()
    }

    /// The part that could make this image as it loads it, if the step reads it in no other way.
    fn loader(&self, image: ValueId) -> Option<Loader> {
        let formulas = [&self.prologue, &self.post_op, &self.filter_prologue].into_iter().flatten();
        let mut others = self.main.operands().skip(1).chain(formulas.flat_map(Node::operands));
        let loads = |part: &Node| part.inputs.first() == Some(&image);
        match (loads(&self.main), self.filter_gradient.as_ref().is_some_and(loads)) {
            _ if others.any(|value| value == image) => None,
            (true, false) => Some(Loader::Main),
            (false, true) => Some(Loader::FilterGradient),
            _ => None,
        }
    }

    fn into_node(self) -> Node {
        if self.is_plain() {
            return self.main;
        }
        let parts = [self.prologue, Some(self.main), self.post_op, self.filter_prologue, self.filter_gradient];
        Node::fusion(parts.into_iter().flatten().collect(), &self.hidden)
    }
}

struct Fuser<'a> {
    graph: &'a mut Graph,
    rules: Fusions,
    /// A step stays where its main part was.
    steps: Vec<Option<Step>>,
    producers: Vec<Option<usize>>,
    readers: Vec<Vec<usize>>,
    kept: Vec<bool>,
}

impl Fuser<'_> {
    fn plain(&self, index: usize) -> Option<&Node> {
        self.steps[index].as_ref().filter(|step| step.is_plain()).map(|step| &step.main)
    }

    fn fuses(&self, main: &Node) -> Fuses {
        self.rules.of(main, &self.graph.values)
    }

    fn is_large_image(&self, value: ValueId) -> bool {
        let tensor = &self.graph.values[value];
        tensor.layout == Layout::ChannelsLast && tensor.count() >= self.rules.least_count
    }

    /// Whether the node does no more than sum, for each channel, a formula of this image.
    fn is_sums(&self, node: &Node, image: ValueId) -> bool {
        let Op::Reduce { reduction: Reduction::Sum, formula, domain } = &node.op else { return false };
        *domain == self.graph.values[image].shape
            && self.graph.values[node.outputs[0]].shape == shape::per_channel(domain)
            && node.outputs.len() <= Fusions::MAX_SUMS
            && (node.epilogue.is_empty() || node.epilogue.only_adds())
            && node.epilogue.addend.is_none_or(|addend| self.graph.values[addend].dtype == DType::F32)
            && images(&self.graph.values, node, formula, image).is_some_and(|images| images <= 1 + Fusions::MAX_IMAGES)
    }

    fn is_map(&self, node: &Node, image: ValueId, most: usize) -> bool {
        is_image_map(&self.graph.values, node, image, most)
    }

    /// A copy of the node with one output, for these parts of one step alone.
    fn repeated<'n>(&mut self, node: &Node, readers: impl IntoIterator<Item = &'n mut Node>) -> Node {
        let own = self.graph.add_value(Tensor { gap: 0, ..self.graph.values[node.outputs[0]].clone() });
        let mut stage = node.stage;
        for reader in readers {
            reader.replace_operand(node.outputs[0], own);
            stage = reader.stage;
        }
        Node { outputs: vec![own], stage, ..node.clone() }
    }

    /// Lets the formulas that read the gradient of pooling each spread it for themselves.
    fn repeat_pool_gradient(&mut self, index: usize) {
        let is_due = |node: &&Node| matches!(node.op, Op::PoolGradient(_)) && node.epilogue.is_empty();
        let Some(spreading) = self.plain(index).filter(is_due).cloned() else { return };
        let image = spreading.outputs[0];
        let readers = self.readers[image].clone();
        let is_post_op = |node: &Node| {
            node.stage == spreading.stage
                && (self.is_sums(node, image) || self.is_map(node, image, 1 + Fusions::MAX_IMAGES))
        };
        if !self.is_large_image(image)
            || self.kept[image]
            || !self.fuses(&spreading).post_op
            || readers.len() > MAX_REPEATS
            || !readers.is_sorted_by(|a, b| a < b)
            || !readers.iter().all(|&at| self.plain(at).is_some_and(is_post_op))
        {
            return;
        }
        self.steps[index] = None;
        for at in readers {
            let Some(Step { main: mut post_op, .. }) = self.steps[at].take() else { continue };
            let main = self.repeated(&spreading, [&mut post_op]);
            self.steps[at] = Some(Step { hidden: main.outputs.clone(), post_op: Some(post_op), ..Step::of(main) });
        }
    }

    /// Lets a step take sums, or the moments, of its result.
    fn take_sums(&mut self, index: usize) {
        let takes_post_op = |node: &&Node| node.outputs.len() == 1 && self.fuses(node).post_op;
        let Some(main) = self.plain(index).filter(takes_post_op) else { return };
        let image = main.outputs[0];
        let has_moments = main.op.convolution().is_some() && main.epilogue.is_at_most_a_bias();
        let is_post_op = |node: &Node| {
            node.stage == main.stage
                && (self.is_sums(node, image) || (has_moments && node.op == Op::Moments))
                && node.operands().all(|value| value == image || self.producers[value] < Some(index))
        };
        let found = self.readers[image].iter().copied().find(|&at| self.plain(at).is_some_and(is_post_op));
        let Some(post_op) = found.filter(|_| self.is_large_image(image)).and_then(|at| self.steps[at].take()) else {
            return;
        };
        post_op.main.outputs.iter().for_each(|&value| self.producers[value] = Some(index));
        post_op.main.operands().for_each(|value| self.readers[value].push(index));
        self.steps[index].iter_mut().for_each(|step| step.post_op = Some(post_op.main.clone()));
    }

    /// Lets the gradient of a convolution's input take that of its filter, which reads the same images.
    fn take_filter_gradient(&mut self, index: usize) {
        let Some(Step { main: main @ Node { op: Op::ConvolveInputGradient(geometry), .. }, .. }) = &self.steps[index]
        else {
            return;
        };
        let is_twin = |node: &Node| {
            matches!(&node.op, Op::ConvolveFilterGradient(own) if own == geometry)
                && (node.inputs[1], node.stage) == (main.inputs[0], main.stage)
                && node.epilogue.is_empty()
                && self.producers[node.inputs[0]] < Some(index)
        };
        let found =
            self.readers[main.inputs[0]].iter().copied().find(|&at| at > index && self.plain(at).is_some_and(is_twin));
        let is_due = self.fuses(main).filter_gradient && self.is_large_image(main.outputs[0]);
        let Some(twin) = found.filter(|_| is_due).and_then(|at| self.steps[at].take()) else { return };
        self.producers[twin.main.outputs[0]] = Some(index);
        self.readers[twin.main.inputs[0]].push(index);
        self.steps[index].iter_mut().for_each(|step| step.filter_gradient = Some(twin.main.clone()));
    }

    /// Moves a map into the first step that reads it. That stores the result for later ones, unless they repeat the map.
    fn take_prologue(&mut self, index: usize) {
        let is_due = |node: &&Node| matches!(node.outputs[..], [image] if self.is_large_image(image) && self.is_map(node, image, Fusions::MAX_IMAGES));
        let Some(map) = self.plain(index).filter(is_due).cloned() else { return };
        let image = map.outputs[0];
        let mut readers = self.readers[image].clone();
        readers.retain(|&at| self.steps[at].is_some());
        readers.sort_unstable();
        readers.dedup();
        let loads = |at: usize, is_hidden: bool| {
            self.steps[at].as_ref().is_some_and(|step| match (step.loader(image), self.fuses(&step.main)) {
                (Some(Loader::Main), fuses) => {
                    if is_hidden {
                        fuses.hidden_prologue
                    } else {
                        fuses.stored_prologue
                    }
                }
                (loader, _) => loader.is_some() && is_hidden && self.is_map(&map, image, 1),
            })
        };
        let Some(&first) = readers.first() else { return };
        let is_hidden = !self.kept[image]
            && readers.len() <= MAX_REPEATS
            && (readers.len() == 1 || self.is_map(&map, image, 1))
            && readers.iter().all(|&at| loads(at, true));
        let is_in_stage = self.steps[first].as_ref().is_some_and(|step| step.main.stage == map.stage);
        if !is_in_stage || !(is_hidden || loads(first, false)) {
            return;
        }
        self.steps[index] = None;
        for &at in if is_hidden { &readers[..] } else { &readers[..1] } {
            let Some(mut step) = self.steps[at].take() else { continue };
            let (loader, Step { main, filter_gradient, .. }) = (step.loader(image), &mut step);
            let prologue =
                if is_hidden { self.repeated(&map, [main].into_iter().chain(filter_gradient)) } else { map.clone() };
            prologue.operands().for_each(|value| self.readers[value].push(at));
            step.hidden.extend(is_hidden.then_some(prologue.outputs[0]));
            *if loader == Some(Loader::Main) { &mut step.prologue } else { &mut step.filter_prologue } = Some(prologue);
            self.steps[at] = Some(step);
        }
    }
}
