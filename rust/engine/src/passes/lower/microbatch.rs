//! Cuts a large batch into micro-batches, "parts" below, and takes each through all its layers and back, so that the
//! images stay in a CPU's cache. Only one part's images then exist at a time.
//!
//! Axis 0 is the slowest in every layout, so a part of a value is a run of its rows. A node is repeated for each part
//! if its rows are independent, or if it sums over them, as the gradient of a weight does.
//!
//! Each part goes through all the weights. So where those are large, only the first layers, which have the largest
//! images and the smallest filters, may run in parts.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::Result;
use crate::ir::{Binary, Epilogue, Formula, Graph, Node, Op, Reduction, ValueId, claim_for_nodes};
use crate::plan::{Microbatch, Target};

/// Each part adds its steps to the plan.
const MAX_NODES: usize = 1 << 14;

/// When a node runs, or a value is complete.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Before,
    EachPart,
    After,
}

/// How a node works on a part.
struct Form {
    /// For each operand, whether it reads only the part's rows.
    reads_rows: Vec<bool>,
    /// Whether the parts' results are terms of a sum, instead of rows.
    sums: bool,
}

pub fn run(graph: &mut Graph, target: &Target) -> Result<()> {
    let Some(Microbatch { cached_bytes, least_gain }) = target.microbatch else { return Ok(()) };
    let Some(batch) = graph.nodes.iter().find_map(|node| batch_of(&node.op)) else { return Ok(()) };
    let whole = Schedule::new(graph, batch, graph.nodes.len());
    let part_bytes = cached_bytes.max(least_gain * whole.whole_bytes(graph));
    let end = (batch > 1 && part_bytes > cached_bytes).then(|| whole.end_of_first_layers(graph, cached_bytes / 2));
    let first_layers = end.flatten().map(|end| Schedule::new(graph, batch, end));
    // The other layers must need no parts themselves.
    let first_layers = first_layers.filter(|schedule| schedule.peak_bytes(graph, Turn::After) < 2 * part_bytes);
    for (schedule, part_bytes) in
        first_layers.map(|first| (first, cached_bytes)).into_iter().chain([(whole, part_bytes)])
    {
        let repeated = schedule.repeated(graph).count();
        let images = schedule.peak_bytes(graph, Turn::EachPart);
        let parts = (images / part_bytes).min(batch).min(MAX_NODES / repeated.max(1));
        // A check that waited for all parts could not stop the first from changing a diff.
        let is_check = |(node, &turn): (&Node, &Turn)| matches!(node.op, Op::CheckIndices(_)) && turn != Turn::Before;
        if parts > 1
            && least_gain * schedule.joined_bytes(graph) <= images
            && !graph.nodes.iter().zip(&schedule.nodes).any(is_check)
        {
            let _room = claim_for_nodes(4 * parts * repeated)?;
            schedule.repeat(graph, batch, parts);
            break;
        }
    }
    Ok(())
}

fn batch_of(op: &Op) -> Option<usize> {
    if let Op::Pool(pooling) = op { Some(pooling.batch) } else { op.convolution().map(|geometry| geometry.batch) }
}

/// `None` if the node needs all rows at once.
fn form(graph: &Graph, node: &Node, batch: usize) -> Option<Form> {
    let shape = |value: ValueId| &graph.values[value].shape[..];
    let (input, output) = (node.inputs.first().map_or(&[][..], |&input| shape(input)), shape(*node.outputs.first()?));
    let all = || vec![true; node.inputs.len()];
    let of_formula = |formula: &Formula, domain: &[usize]| {
        let has_rows = |&input: &ValueId| shape(input).len() == domain.len() && shape(input).first() == domain.first();
        let is_cuttable = domain.first()?.is_multiple_of(batch) && formula.coordinate_axes().all(|axis| axis != 0);
        is_cuttable.then(|| node.inputs.iter().map(has_rows).collect())
    };
    let (mut reads_rows, sums) = match &node.op {
        Op::Map(formula) => (of_formula(formula, output)?, false),
        Op::Reduce { formula, domain, .. } if output.first() == domain.first() => (of_formula(formula, domain)?, false),
        Op::Reduce { reduction: Reduction::Sum, formula, domain } => (of_formula(formula, domain)?, true),
        Op::MatMul(product) if !product.left_transposed => (vec![true, false], false),
        Op::MatMul(product) if !product.right_transposed => (all(), true),
        Op::Convolve(_) | Op::ConvolveInputGradient(_) if node.outputs.len() == 1 => (vec![true, false], false),
        Op::ConvolveFilterGradient(_) => (all(), true),
        Op::Pool(_) | Op::PoolGradient(_) | Op::Lrn(_) | Op::LrnGradient(_) | Op::Reshape => (all(), false),
        Op::Softmax { axis } | Op::TopK { axis } | Op::Concat { axis } if *axis != 0 => (all(), false),
        Op::Copy { offsets } if offsets.first() == Some(&0) && input.first() == output.first() => (all(), false),
        Op::Permute { order } if order.first() == Some(&0) => (all(), false),
        _ => return None,
    };
    let Epilogue { bias, addend, gate, .. } = node.epilogue;
    reads_rows.extend(bias.map(|_| false).into_iter().chain([addend, gate].into_iter().flatten().map(|_| !sums)));
    let has_rows = |value| shape(value).first().is_some_and(|&rows| rows > 0 && rows.is_multiple_of(batch));
    let is_cuttable = node.operands().zip(&reads_rows).all(|(value, &reads_rows)| !reads_rows || has_rows(value))
        && if sums { node.epilogue.is_empty() || node.epilogue.only_adds() } else { has_rows(node.outputs[0]) };
    is_cuttable.then_some(Form { reads_rows, sums })
}

struct Schedule {
    forms: Vec<Option<Form>>,
    nodes: Vec<Turn>,
    values: Vec<Turn>,
}

impl Schedule {
    /// Parts begin at convolutions and pooling, and go on as far as they can, but not to node `end`.
    fn new(graph: &Graph, batch: usize, end: usize) -> Self {
        let form_of = |(index, node)| form(graph, node, batch).filter(|_| index < end);
        let forms = graph.nodes.iter().enumerate().map(form_of).collect();
        let mut schedule = Self { forms, nodes: Vec::new(), values: vec![Turn::Before; graph.values.len()] };
        for (node, form) in graph.nodes.iter().zip(&schedule.forms) {
            let turn_of = |(position, value): (usize, ValueId)| match schedule.values[value] {
                Turn::EachPart if form.as_ref().is_none_or(|form| !form.reads_rows[position]) => Turn::After,
                turn => turn,
            };
            let earliest = if form.is_some() && batch_of(&node.op).is_some() { Turn::EachPart } else { Turn::Before };
            let turn = node.operands().enumerate().map(turn_of).fold(earliest, Turn::max);
            let is_sum = turn == Turn::EachPart && form.as_ref().is_some_and(|form| form.sums);
            node.outputs.iter().for_each(|&value| schedule.values[value] = if is_sum { Turn::After } else { turn });
            schedule.nodes.push(turn);
        }
        schedule.extend_to_producers(graph);
        schedule
    }

    /// What only the parts read, each its own rows, is made part by part too.
    fn extend_to_producers(&mut self, graph: &Graph) {
        let mut is_needed_whole = graph.kept();
        for (index, node) in graph.nodes.iter().enumerate().rev() {
            let gives_rows = self.forms[index].as_ref().is_some_and(|form| !form.sums);
            if self.nodes[index] == Turn::Before && gives_rows && !node.outputs.iter().any(|&v| is_needed_whole[v]) {
                self.nodes[index] = Turn::EachPart;
                node.outputs.iter().for_each(|&value| self.values[value] = Turn::EachPart);
            }
            self.read_whole(index, node).for_each(|value| is_needed_whole[value] = true);
        }
    }

    fn read_whole<'a>(&'a self, index: usize, node: &'a Node) -> impl Iterator<Item = ValueId> + 'a {
        let form = self.forms[index].as_ref().filter(|_| self.nodes[index] == Turn::EachPart);
        let is_whole = move |&(position, _): &(usize, ValueId)| form.is_none_or(|form| !form.reads_rows[position]);
        node.operands().enumerate().filter(is_whole).map(|(_, value)| value)
    }

    fn repeated<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = (usize, &'a Node)> + 'a {
        graph.nodes.iter().enumerate().filter(|&(index, _)| self.nodes[index] == Turn::EachPart)
    }

    /// The node before which the live images are smallest, of those that follow from a quarter to all of so many bytes
    /// of weights.
    fn end_of_first_layers(&self, graph: &Graph, most_weights: usize) -> Option<usize> {
        let (readers, kept) = (graph.readers(), graph.kept());
        let (mut weights, mut live, mut ends) = (0, HashSet::new(), Vec::new());
        for (index, node) in self.repeated(graph) {
            weights += total_bytes(graph, self.read_whole(index, node));
            if weights > most_weights {
                break;
            }
            live.extend(&node.outputs);
            live.retain(|&value: &ValueId| kept[value] || readers[value].last().is_some_and(|&last| last > index));
            if weights >= most_weights / 4 {
                ends.push((total_bytes(graph, live.iter().copied()), index + 1));
            }
        }
        ends.into_iter().min().map(|(_, end)| end)
    }

    /// The most that the values of a turn hold at one time, if there is only one part.
    fn peak_bytes(&self, graph: &Graph, turn: Turn) -> usize {
        let owners = graph.owners();
        let mut live = HashSet::new();
        let (mut bytes, mut peak) = (0, 0);
        for node in graph.nodes.iter().rev().filter(|node| node.op != Op::Reshape) {
            let touched = node.values().map(|value| owners[value]);
            for value in touched.filter(|&value| self.values[value] == turn) {
                bytes += if live.insert(value) { graph.values[value].bytes() } else { 0 };
            }
            peak = peak.max(bytes);
            bytes -= total_bytes(graph, node.outputs.iter().copied().filter(|value| live.remove(value)));
        }
        peak
    }

    /// The values in parts that are needed whole too.
    fn joined(&self, graph: &Graph) -> Vec<bool> {
        let mut is_needed = graph.kept();
        for (index, node) in graph.nodes.iter().enumerate() {
            self.read_whole(index, node).for_each(|value| is_needed[value] = true);
        }
        is_needed.iter().zip(&self.values).map(|(&is_needed, &turn)| is_needed && turn == Turn::EachPart).collect()
    }

    fn joined_bytes(&self, graph: &Graph) -> usize {
        let joined = self.joined(graph);
        total_bytes(graph, (0..joined.len()).filter(|&value| joined[value]))
    }

    /// What every part goes through whole: weights, and the sums of their gradients.
    fn whole_bytes(&self, graph: &Graph) -> usize {
        let sums = |node: &Node| node.outputs.clone().into_iter().filter(|&value| self.values[value] == Turn::After);
        let whole = self.repeated(graph).flat_map(|(index, node)| self.read_whole(index, node).chain(sums(node)));
        total_bytes(graph, whole.collect::<HashSet<_>>().into_iter())
    }

    fn repeat(&self, graph: &mut Graph, batch: usize, parts: usize) {
        let joined = self.joined(graph);
        let nodes = std::mem::take(&mut graph.nodes);
        let at = |turn| (0..nodes.len()).filter(move |&index| self.nodes[index] == turn);
        graph.nodes.extend(at(Turn::Before).map(|index| nodes[index].clone()));
        // For each value, its rows in every part so far, or its sum up to that part.
        let mut history: Vec<Vec<ValueId>> = vec![Vec::new(); graph.values.len()];
        for number in 0..parts {
            let items = batch * number / parts..batch * (number + 1) / parts;
            let mut part = Part { graph, batch, items, rows: HashMap::new(), history: &mut history };
            for (node, form) in at(Turn::EachPart).filter_map(|at| Some((&nodes[at], self.forms[at].as_ref()?))) {
                part.add(node, form);
            }
        }
        for node in at(Turn::EachPart).map(|index| &nodes[index]) {
            for &value in node.outputs.iter().filter(|&&value| joined[value]) {
                graph.nodes.push(node.sibling(Op::Concat { axis: 0 }, std::mem::take(&mut history[value]), value));
            }
        }
        graph.nodes.extend(at(Turn::After).map(|index| nodes[index].clone()));
        graph.nodes.sort_by_key(|node| node.stage);
    }
}

fn total_bytes(graph: &Graph, values: impl Iterator<Item = ValueId>) -> usize {
    values.map(|value| graph.values[value].bytes()).sum()
}

/// Writes the nodes for some items of the batch.
struct Part<'a> {
    graph: &'a mut Graph,
    batch: usize,
    items: Range<usize>,
    /// For each value of the whole batch, this part's rows of it.
    rows: HashMap<ValueId, ValueId>,
    history: &'a mut [Vec<ValueId>],
}

impl Part<'_> {
    fn add(&mut self, whole: &Node, form: &Form) {
        let mut node = Node { op: self.shrunk(&whole.op), ..whole.clone() };
        if form.sums && self.items.start > 0 {
            node.epilogue = Epilogue::default();
        }
        for (operand, _) in node.operands_mut().zip(&form.reads_rows).filter(|&(_, &reads_rows)| reads_rows) {
            *operand = self.rows_of(*operand, whole);
        }
        let mut additions = Vec::new();
        for (output, &value) in node.outputs.iter_mut().zip(&whole.outputs) {
            let tensor = self.graph.values[value].clone();
            *output = if form.sums { self.graph.add_value(tensor.clone()) } else { self.add_rows(value) };
            let mut result = *output;
            if let Some(&so_far) = self.history[value].last().filter(|_| form.sums) {
                result = if self.items.end == self.batch { value } else { self.graph.add_value(tensor) };
                additions.push(whole.sibling(Op::binary(Binary::Add), vec![so_far, *output], result));
            }
            self.history[value].push(result);
        }
        self.graph.nodes.extend([node].into_iter().chain(additions));
    }

    fn share(&self, rows: usize) -> usize {
        rows / self.batch * self.items.len()
    }

    fn add_rows(&mut self, value: ValueId) -> ValueId {
        let mut tensor = self.graph.values[value].clone();
        tensor.shape[0] = self.share(tensor.shape[0]);
        let rows = self.graph.add_value(tensor);
        self.rows.insert(value, rows);
        rows
    }

    /// Those of a value that was made whole are copied out of it.
    fn rows_of(&mut self, value: ValueId, reader: &Node) -> ValueId {
        if let Some(&rows) = self.rows.get(&value) {
            return rows;
        }
        let (rows, shape) = (self.add_rows(value), &self.graph.values[value].shape);
        let mut offsets = vec![0; shape.len()];
        offsets[0] = (shape[0] / self.batch * self.items.start) as isize;
        self.graph.nodes.push(reader.sibling(Op::Copy { offsets }, vec![value], rows));
        rows
    }

    fn shrunk(&self, op: &Op) -> Op {
        let mut op = op.clone();
        let rows = match &mut op {
            Op::Reduce { domain, .. } => &mut domain[0],
            Op::MatMul(product) if product.left_transposed => &mut product.depth,
            Op::MatMul(product) => &mut product.rows,
            Op::Convolve(geometry) | Op::ConvolveInputGradient(geometry) | Op::ConvolveFilterGradient(geometry) => {
                &mut geometry.batch
            }
            Op::Pool(pooling) | Op::PoolGradient(pooling) => &mut pooling.batch,
            _ => return op,
        };
        *rows = self.share(*rows);
        op
    }
}
