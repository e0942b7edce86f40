//! Folds sums, ReLU and its gradient into the node that produces their operand.

use crate::ir::{Binary, Epilogue, Graph, Node, Op, Term, Unary, ValueId};

pub(super) fn fuse(graph: &mut Graph, takes_epilogue: fn(&Op) -> bool) {
    let (mut producers, readers, kept) = (graph.producers(), graph.readers(), graph.kept());
    let mut nodes: Vec<Option<Node>> = graph.nodes.drain(..).map(Some).collect();
    for index in 0..nodes.len() {
        let Some(map) = nodes[index].clone() else { continue };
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
            let ready = work.operand().is_none_or(|operand| producers[operand].is_none_or(|other| other < at));
            let can_wait = producer.outputs.len() == 1;
            let suitable = producer.stage == map.stage && producer.outputs[0] == value && takes_epilogue(&producer.op);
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

/// The inputs whose producer could do a map's work, each with that work. Maps still have one function each here.
fn absorptions(map: &Node) -> Vec<(ValueId, Work)> {
    let Op::Map(formula) = &map.op else { return Vec::new() };
    match (formula.terms.last(), &map.inputs[..]) {
        (Some(Term::Unary(Unary::Relu, _)), &[x]) => vec![(x, Work::Relu)],
        (Some(Term::Binary(Binary::Gate, ..)), &[x, gate]) => vec![(x, Work::Gate(gate))],
        (Some(Term::Binary(Binary::Add, ..)), &[a, b]) => vec![(a, Work::Add(b)), (b, Work::Add(a))],
        _ => Vec::new(),
    }
}
