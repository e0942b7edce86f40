//! Launches of moments, softmax, top-k and random numbers.

use ferrocaffe_engine::ir::{Node, Op};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::{Arguments, Hardware, Launch, Operand, file_named, width_for};

const ITEMS_PER_COMPUTE_UNIT: usize = 1024;
const ROWS_PER_ITEM: usize = 8;

/// The packs of channels of a work-group: enough for whole cache lines of an image, and fewer for its parts' moments.
const IMAGE_BREADTH: usize = 16;
const MERGED_BREADTH: usize = 2;

/// The launches for the moments of a node, which read its image from memory; none if it has no moments.
pub(super) fn moments(plan: &Plan, node: &Node, hardware: &Hardware) -> Vec<Launch> {
    let Some([image, mean, variance]) = node.moments() else { return Vec::new() };
    let (group, channels) = (hardware.group, plan.tensor(mean).count());
    let (rows, width) = (plan.tensor(image).count() / channels, width_for(&[channels]));
    let breadth = |most: usize| (channels / width).next_power_of_two().min(most).min(group);
    let columns = |breadth| (channels / width).div_ceil(breadth);
    let launch = |entry, buffers: [Operand; 3], rows, breadth, parts| {
        let arguments = Arguments::default().buffers(buffers, 3).words([rows, channels, group / breadth]);
        let arguments = arguments.divisor(columns(breadth)).words([parts]);
        Launch::new(file_named!("moments.cl"), entry, group, width, columns(breadth) * parts * group, arguments)
    };
    let [image, mean, variance] = [image, mean, variance].map(Operand::Value);
    let (wide, parts_at) = (breadth(IMAGE_BREADTH), Operand::Workspace(0));
    let parts = hardware.compute_units * ITEMS_PER_COMPUTE_UNIT / group / columns(wide);
    match parts.min(rows / (group / wide * ROWS_PER_ITEM)) {
        0 | 1 => vec![launch("moments", [mean, variance, image], rows, wide, 1)],
        parts => {
            let merge = launch("merge_moments", [mean, variance, parts_at], parts, breadth(MERGED_BREADTH), 1);
            vec![
                launch("moments", [parts_at, Operand::Absent, image], rows, wide, parts),
                Launch { workspace_bytes: 3 * parts * channels * size_of::<f32>(), ..merge },
            ]
        }
    }
}

pub(super) fn softmax_or_top_k(plan: &Plan, node: &Node, hardware: &Hardware, axis: usize) -> Launch {
    let [outer, length, inner] = shape::around(&plan.tensor(node.inputs[0]).shape, axis);
    let (lines, k) = (outer * inner, plan.tensor(node.outputs[0]).shape[axis]);
    // Neighbouring work-items must read neighbouring elements.
    let lanes = if inner < IMAGE_BREADTH { length.next_power_of_two().min(hardware.group) } else { 1 };
    let entry = if let Op::TopK { .. } = node.op { "top_k" } else { "softmax" };
    let uses_subgroups = hardware.has_subgroups && entry == "softmax" && lanes == hardware.group;
    let arguments = Arguments::default().values(&node.outputs, 2).value(node.inputs[0]);
    let arguments = arguments.words([lines, length, k, lanes]).divisor(inner);
    let mut launch = Launch::new(file_named!("lines.cl"), entry, hardware.group, 1, lines * lanes, arguments);
    launch.source.uses_subgroups = uses_subgroups;
    launch.defining([("USES_SUBGROUPS", uses_subgroups.into())])
}

pub(super) fn random(plan: &Plan, node: &Node, hardware: &Hardware, stream: u32) -> Launch {
    let count = plan.tensor(node.outputs[0]).count();
    let arguments = Arguments::default().value(node.outputs[0]).value(node.inputs[0]).words([count, stream as usize]);
    Launch::new(file_named!("indices.cl"), "random_numbers", hardware.group, 1, count, arguments)
}
