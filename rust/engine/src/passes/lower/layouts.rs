//! Gives each value its layout, and inserts a copy where a reader needs another layout.

use std::collections::HashMap;

use crate::ir::{Graph, Layout, Node, Op, ValueId};
use crate::plan::{Layouts, Target};

pub fn run(graph: &mut Graph, target: &Target) {
    let preferences = preferences(graph, target);
    let mut chooser = Chooser { kept: graph.kept(), preferences, converted: HashMap::new(), target, graph };
    let mut outputs_of = vec![Vec::new(); chooser.graph.values.len()];
    for (index, output) in chooser.graph.outputs.iter().enumerate() {
        outputs_of[output.value].push(index);
    }
    for node in std::mem::take(&mut chooser.graph.nodes) {
        let node = chooser.place(node);
        // Slots are always row-major.
        for &value in &node.outputs {
            for &index in &outputs_of[value] {
                chooser.graph.outputs[index].value = chooser.convert(&node, value, Layout::RowMajor);
            }
        }
    }
}

/// For each value, the layout that its first reader with no choice needs.
fn preferences(graph: &Graph, target: &Target) -> Vec<Option<Layout>> {
    let mut preferences = vec![None; graph.values.len()];
    graph.outputs.iter().for_each(|output| preferences[output.value] = Some(Layout::RowMajor));
    for node in graph.nodes.iter().rev() {
        if let Some(layouts) = target.layouts(&node.op) {
            node.inputs.iter().enumerate().for_each(|(index, &value)| preferences[value] = Some(layouts.input(index)));
        }
    }
    preferences
}

struct Chooser<'a> {
    graph: &'a mut Graph,
    target: &'a Target,
    kept: Vec<bool>,
    preferences: Vec<Option<Layout>>,
    /// Each value's copy in the other layout.
    converted: HashMap<ValueId, ValueId>,
}

impl Chooser<'_> {
    fn place(&mut self, mut node: Node) -> Node {
        let fixed = self.target.layouts(&node.op);
        let layout = fixed.map_or_else(|| self.free_choice(&node), |layouts| layouts.outputs);
        for index in 0..node.inputs.len() {
            let needed = match node.op {
                Op::Concat { .. } => Some(layout),
                _ => fixed.map(|layouts| layouts.input(index)),
            };
            if let Some(needed) = needed {
                node.inputs[index] = self.convert(&node, node.inputs[index], needed);
            }
        }
        node.epilogue.addend = node.epilogue.addend.map(|addend| self.convert(&node, addend, layout));
        node.epilogue.gate = node.epilogue.gate.map(|gate| self.convert(&node, gate, layout));
        for &value in &node.outputs {
            self.graph.values[value] = self.graph.values[value].with_layout(layout);
        }
        // Between an image that is kept channels-last and its row-major NHWC, no element moves.
        if matches!(node.op, Op::Permute { .. }) && fixed != Some(Layouts::ROW_MAJOR) {
            node.op = Op::Reshape;
        }
        self.graph.nodes.push(node.clone());
        node
    }

    /// The layout of the outputs of a node that can write either.
    fn free_choice(&self, node: &Node) -> Layout {
        let Some(&output) = node.outputs.first() else { return Layout::RowMajor };
        let layout_of = |value: ValueId| self.graph.values[value].layout;
        let any_channels_last = |values: &[ValueId]| values.iter().any(|&value| layout_of(value) != Layout::RowMajor);
        let inherited = if any_channels_last(&node.inputs) { Layout::ChannelsLast } else { Layout::RowMajor };
        match node.op {
            Op::Copy { .. } => {
                let companion = node.epilogue.addend.or(node.epilogue.gate).map(layout_of);
                companion.or(self.preferences[output]).unwrap_or(inherited)
            }
            Op::Concat { .. } => inherited,
            Op::Map(_) => {
                let shape = &self.graph.values[output].shape;
                let whole: Vec<ValueId> =
                    node.inputs.iter().copied().filter(|&value| self.graph.values[value].shape == *shape).collect();
                let mixed = whole.iter().any(|&value| layout_of(value) == Layout::RowMajor);
                if whole.is_empty() {
                    self.preferences[output].unwrap_or(inherited)
                } else if !any_channels_last(&whole) || (mixed && node.outputs.iter().any(|&value| self.kept[value])) {
                    // A gradient on its way into a slot changes its layout as it is read.
                    Layout::RowMajor
                } else {
                    Layout::ChannelsLast
                }
            }
            _ => Layout::RowMajor,
        }
    }

    fn convert(&mut self, neighbour: &Node, value: ValueId, layout: Layout) -> ValueId {
        if self.graph.values[value].is(layout) {
            return value;
        }
        let (copy, tensor) = (Op::Copy { offsets: vec![0; 4] }, self.graph.values[value].with_layout(layout));
        *self.converted.entry(value).or_insert_with(|| self.graph.emit(neighbour, copy, vec![value], tensor))
    }
}
