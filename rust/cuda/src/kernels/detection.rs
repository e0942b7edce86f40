//! Launches that match, mine and suppress boxes.

use ferrocaffe_engine::ir::{Matching, Node, Selection};
use ferrocaffe_engine::plan::Plan;

use super::{BLOCK, File, Launch, Params, Pointer};

fn operands(node: &Node) -> Params {
    node.outputs.iter().chain(&node.inputs).fold(Params::default(), |params, &value| params.value(value))
}

pub(super) fn match_boxes(plan: &Plan, node: &Node, matching: &Matching) -> Launch {
    let (boxes, objects) = (&plan.tensor(node.inputs[0]).shape, plan.tensor(node.inputs[1]).count());
    let params =
        operands(node).pointer(Pointer::Workspace).words([boxes[2], boxes[1], objects]).floats([matching.threshold]);
    let launch = Launch::new(File::Detection, "match_boxes", plan.tensor(node.outputs[0]).shape[0] * BLOCK, params);
    Launch { workspace_bytes: objects * size_of::<u64>(), ..launch }
}

pub(super) fn mark_greatest(plan: &Plan, node: &Node) -> Launch {
    let matrix = &plan.tensor(node.inputs[0]).shape;
    Launch::new(File::Detection, "mark_greatest", matrix[0] * BLOCK, operands(node).words([matrix[1]]))
}

pub(super) fn suppress_boxes(plan: &Plan, node: &Node, selection: &Selection) -> Vec<Launch> {
    let [images, count, classes] = [0, 1, 2].map(|axis| plan.tensor(node.inputs[1]).shape[axis]);
    let (sets, rows) = (plan.tensor(node.inputs[0]).shape[3], plan.tensor(node.outputs[0]).shape[1]);
    let (entering, background) = (selection.entering.min(count), selection.background.unwrap_or(classes).min(classes));
    let staying = entering.min(rows);
    let params = operands(node).pointer(Pointer::Workspace);
    let params = params.words([images, count, classes, sets, rows, entering, staying, background]);
    let params = params.floats([selection.least_score, selection.threshold, selection.border]);
    let workspace_bytes = images * classes * staying * size_of::<u64>();
    let launch = |(entry, blocks): (&str, usize)| Launch {
        workspace_bytes,
        ..Launch::new(File::Detection, entry, blocks * BLOCK, params.clone())
    };
    [("suppress_class", images * classes), ("best_of_image", images)].map(launch).into()
}
