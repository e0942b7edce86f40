//! Joins LRN with the pooling after it, and their gradients, so that the large image between them never reaches memory.

use crate::ir::{DType, Graph, Node, Op};
use crate::plan::Target;

pub fn run(graph: &mut Graph, target: &Target) {
    let can_join = target.takes_lrn_pool;
    let (producers, readers, kept) = (graph.producers(), graph.readers(), graph.kept());
    let mut is_absorbed = vec![false; graph.nodes.len()];
    for index in 0..graph.nodes.len() {
        let second = &graph.nodes[index];
        let between = match second.op {
            Op::Pool(_) => second.inputs[0],
            Op::LrnGradient(_) => second.inputs[1],
            _ => continue,
        };
        let Some(at) = producers[between].filter(|_| readers[between].len() == 1 && !kept[between]) else { continue };
        let first = &graph.nodes[at];
        let (op, inputs, argmax) = match (&first.op, &second.op, &first.inputs[..]) {
            (&Op::Lrn(lrn), &Op::Pool(pooling), &[image]) if can_join(&lrn, &pooling) => {
                (Op::LrnPool(lrn, pooling), vec![image], second.outputs.get(1).copied())
            }
            (&Op::PoolGradient(pooling), &Op::LrnGradient(lrn), &[gradient, argmax]) if can_join(&lrn, &pooling) => {
                (Op::LrnPoolGradient(lrn, pooling), vec![gradient, second.inputs[0], argmax], Some(argmax))
            }
            _ => continue,
        };
        let has_byte_argmax = argmax.is_none_or(|argmax| graph.values[argmax].dtype == DType::U8);
        if has_byte_argmax && first.epilogue.is_empty() && first.stage == second.stage {
            graph.nodes[index] = Node { op, inputs, ..second.clone() };
            is_absorbed[at] = true;
        }
    }
    let mut is_absorbed = is_absorbed.into_iter();
    graph.nodes.retain(|_| is_absorbed.next() == Some(false));
}
