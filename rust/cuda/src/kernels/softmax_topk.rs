//! Launches of softmax and top-k. A line is the elements along their axis.

use ferrocaffe_engine::ir::{Node, Op};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::{BLOCK, File, Launch, Params, WARP};

/// A line of up to so many elements would leave most of a warp idle.
const SHORT_LINE: usize = 8;

/// With up to so many lines the card has a warp for each.
const FEW_LINES: usize = 2048;

pub(super) fn launch(plan: &Plan, node: &Node, axis: usize) -> Launch {
    let [outer, length, inner] = shape::around(&plan.tensor(node.inputs[0]).shape, axis);
    let (lines, k) = (outer * inner, plan.tensor(node.outputs[0]).shape[axis]);
    // Where there are many lines, neighbouring threads must read neighbouring elements.
    let by_thread = length <= SHORT_LINE || inner >= WARP / 2 && lines > FEW_LINES;
    let (entry, lanes) = match node.op {
        Op::TopK { .. } if by_thread => ("top_k_by_thread", 1),
        Op::TopK { .. } => ("top_k_by_warp", WARP),
        _ if by_thread => ("softmax_by_thread", 1),
        _ if inner == 1 && length > BLOCK => ("softmax_by_block", BLOCK),
        _ => ("softmax_by_warp", WARP),
    };
    let params = Params::default().value(node.outputs[0]).optional(node.outputs.get(1).copied()).value(node.inputs[0]);
    Launch::new(File::SoftmaxTopK, entry, lines * lanes, params.words([lines, length, k]).divisor(inner))
}
