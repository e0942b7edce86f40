//! Launches that resize and sample images.

use ferrocaffe_engine::ir::{Node, Op, Regions, Resampling};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::{BLOCK, File, Launch, Params};

pub(super) fn resample(plan: &Plan, node: &Node, resampling: &Resampling) -> Launch {
    let Resampling { axis, input_step, output_step, reach } = *resampling;
    let inputs = plan.tensor(node.inputs[0]).shape[axis];
    let output = plan.tensor(node.outputs[0]);
    let [_, outputs, inner] = shape::around(&output.shape, axis);
    let params = Params::default().value(node.outputs[0]).value(node.inputs[0]);
    let params = params.words([output.count(), inputs, input_step, output_step, reach]).divisor(outputs).divisor(inner);
    Launch::new(File::Sampling, "resample", output.count(), params)
}

/// A pick or a place.
pub(super) fn positions(plan: &Plan, node: &Node) -> Launch {
    let positions = plan.tensor(node.inputs[1]);
    let output = plan.tensor(node.outputs[0]);
    let (entry, threads, matrix) = match node.op {
        Op::Place { sums } => (if sums { "place_sums" } else { "place_last" }, output.shape[0] * BLOCK, output),
        _ => ("pick", output.count(), plan.tensor(node.inputs[0])),
    };
    let params = Params::default().value(node.outputs[0]).value(node.inputs[0]).value(node.inputs[1]);
    let params = params.words([positions.count(), matrix.shape[1]]).divisor(positions.shape[1]);
    Launch::new(File::Sampling, entry, threads, params)
}

pub(super) fn pool_regions(plan: &Plan, node: &Node, regions: &Regions) -> Launch {
    let images = &plan.tensor(node.inputs[0]).shape;
    let count = plan.tensor(node.outputs[0]).count();
    let params = node.outputs.iter().chain(&node.inputs).fold(Params::default(), |params, &value| params.value(value));
    let params = params.words([count, images[0], images[1], images[2]]).floats([regions.scale]);
    let params = params.divisor(regions.rows).divisor(regions.columns).divisor(images[3]);
    Launch::new(File::Sampling, "pool_regions", count, params)
}
