//! Folds sums, ReLU and its gradient into the node that produces their operand.

use crate::ir::{Binary, Epilogue, Graph, Node, Op, Term, Unary, ValueId};
use crate::plan::Target;

/// Leaves out reductions that may yet be joined, which an epilogue would prevent.
pub fn run(graph: &mut Graph, target: &Target) {
    fuse(graph, target, |op| !(target.takes_joint_reductions && matches!(op, Op::Reduce { .. })));
}

pub fn run_on_reductions(graph: &mut Graph, target: &Target) {
    fuse(graph, target, |op| matches!(op, Op::Reduce { .. }));
}

/// Fuses into the operations that both the target and `is_due` accept.
fn fuse(graph: &mut Graph, target: &Target, is_due: impl Fn(&Op) -> bool) {
    let takes_epilogue = |op: &Op| (target.takes_epilogue)(op) && is_due(op);
    let (mut producers, readers, kept) = (graph.producers(), graph.readers(), graph.kept());
    let mut nodes: Vec<Option<Node>> = graph.nodes.drain(..).map(Some).collect();
    for index in 0..nodes.len() {
        let Some(map) = nodes[index].clone() else { continue };
        let is_formula = |&reader: &usize| {
            nodes[reader].as_ref().is_some_and(|node| matches!(node.op, Op::Map(_) | Op::Reduce { .. }))
        };
        let is_repeated =
            |&value: &ValueId| target.rewrites.rematerialize && !kept[value] && readers[value].iter().all(is_formula);
        let readers_can_gate = map.outputs.first().is_some_and(is_repeated);
        let shape = map.outputs.first().map(|&value| &graph.values[value].shape);
        if map.inputs.iter().any(|&value| Some(&graph.values[value].shape) != shape) {
            continue;
        }
        // Of a sum's two operands, the one computed last can take the other as it is.
        let mut choices = absorptions(&map);
        choices.sort_by_key(|(value, _)| std::cmp::Reverse(producers[*value]));
        for (value, work) in choices {
            let Some(at) = producers[value].filter(|_| readers[value].len() == 1 && !kept[value]) else { continue };
            let Some(producer) = nodes[at].as_ref() else { continue };
            let Some(epilogue) = work.after(producer.epilogue) else { continue };
            // Formulas gate for free as they read, whereas a library's result may need another pass for it, and
            // a gate that only formulas read need not be stored at all.
            let is_costly = |gate| producer.epilogue.is_empty() || is_repeated(&gate);
            if matches!(work, Work::Gate(gate) if is_costly(gate)) && readers_can_gate {
                continue;
            }
            // An addend that a formula makes for this sum alone is better merged with the sum than stored for it.
            let is_formula_of_one = |operand: ValueId| {
                let producer = producers[operand].and_then(|other| nodes[other].as_ref());
                producer.is_some_and(|node| matches!(node.op, Op::Map(_)))
                    && readers[operand].len() == 1
                    && !kept[operand]
            };
            if target.rewrites.fuse_elementwise && matches!(work, Work::Add(addend) if is_formula_of_one(addend)) {
                continue;
            }
            let ready = work.operand().is_none_or(|operand| producers[operand].is_none_or(|other| other < at));
            let can_wait = producer.outputs.len() == 1;
            let suitable = producer.stage == map.stage
                && producer.outputs[0] == value
                && takes_epilogue(&producer.op)
                && (can_wait || !matches!(producer.op, Op::Reduce { .. }));
            if suitable && (ready || can_wait) {
                let mut fused = Node { epilogue, ..producer.clone() };
                fused.outputs[0] = map.outputs[0];
                let place = if ready { at } else { index };
                (nodes[at], nodes[index]) = (None, None);
                nodes[place] = Some(fused);
                producers[map.outputs[0]] = Some(place);
                break;
            }
        }
    }
    graph.nodes = nodes.into_iter().flatten().collect();
}

#[derive(Clone, Copy)]
enum Work {
    Add(ValueId),
    Relu,
    Gate(ValueId),
}

impl Work {
    fn operand(self) -> Option<ValueId> {
        match self {
            Self::Add(value) | Self::Gate(value) => Some(value),
            Self::Relu => None,
        }
    }

    /// The epilogue with this work at its end, if its fixed order allows that.
    fn after(self, epilogue: Epilogue) -> Option<Epilogue> {
        match (self, epilogue) {
            (Self::Add(value), Epilogue { addend: None, relu: false, gate: None, .. }) => {
                Some(Epilogue { addend: Some(value), ..epilogue })
            }
            (Self::Relu, Epilogue { gate: None, .. }) => Some(Epilogue { relu: true, ..epilogue }),
            (Self::Gate(value), Epilogue { gate: None, .. }) => Some(Epilogue { gate: Some(value), ..epilogue }),
            _ => None,
        }
    }
}

/// The inputs whose producer could do a map's work, each with that work.
fn absorptions(map: &Node) -> Vec<(ValueId, Work)> {
    match (map.single_term(), &map.inputs[..]) {
        (Some(Term::Unary(Unary::Relu, _)), &[x]) => vec![(x, Work::Relu)],
        (Some(Term::Binary(Binary::Gate, ..)), &[x, gate]) => vec![(x, Work::Gate(gate))],
        (Some(Term::Binary(Binary::Add, ..)), &[a, b]) => vec![(a, Work::Add(b)), (b, Work::Add(a))],
        _ => Vec::new(),
    }
}
