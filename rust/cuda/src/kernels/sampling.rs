//! Launches that resize and sample images.

use ferrocaffe_engine::ir::{Node, Regions, Resampling, Tensor};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::{BLOCK, File, Launch, Params, pack_width, widest_pack};

/// As in `sampling.cu`: the elements of a thread that resamples, and those of a block that sums into places.
const RESAMPLED_PER_THREAD: usize = 4;
const TILE_OF_SUMS: usize = 1024;

pub(super) fn resample(plan: &Plan, node: &Node, resampling: &Resampling) -> Launch {
    let Resampling { axis, input_step, output_step, reach } = *resampling;
    let inputs = plan.tensor(node.inputs[0]).shape[axis];
    let [outer, outputs, inner] = shape::around(&plan.tensor(node.outputs[0]).shape, axis);
    let lanes = inner.div_ceil(RESAMPLED_PER_THREAD);
    let threads = outer * outputs * lanes;
    let params = Params::default().value(node.outputs[0]).value(node.inputs[0]);
    let params = params.words([threads, inputs, input_step, output_step, reach, inner]).divisor(outputs).divisor(lanes);
    Launch::new(File::Sampling, "resample", threads, params)
}

/// The `PositionParams` of `sampling.cu`.
fn position_params(plan: &Plan, node: &Node, matrix: &Tensor) -> Params {
    let positions = plan.tensor(node.inputs[1]);
    let params = Params::default().value(node.outputs[0]).value(node.inputs[0]).value(node.inputs[1]);
    params.words([positions.count(), matrix.count(), matrix.shape[1]]).divisor(positions.shape[1])
}

pub(super) fn pick(plan: &Plan, node: &Node) -> Launch {
    let params = position_params(plan, node, plan.tensor(node.inputs[0]));
    Launch::new(File::Sampling, "pick", plan.tensor(node.outputs[0]).count(), params)
}

pub(super) fn place_sums(plan: &Plan, node: &Node) -> Launch {
    let matrix = plan.tensor(node.outputs[0]);
    let params = position_params(plan, node, matrix);
    let mut launch = Launch::new(File::Sampling, "place_sums", matrix.shape[0] * BLOCK, params);
    launch.grid[1] = matrix.shape[1].div_ceil(TILE_OF_SUMS) as u32;
    launch
}

pub(super) fn place_last(plan: &Plan, node: &Node) -> Vec<Launch> {
    let matrix = plan.tensor(node.outputs[0]);
    let (params, width) = (position_params(plan, node, matrix), pack_width(widest_pack(plan, node), &[matrix.count()]));
    let over_matrix = |name| Launch::packed(File::Sampling, name, width, matrix.count(), params.clone());
    let claim = Launch::new(File::Sampling, "claim_places", plan.tensor(node.inputs[1]).count(), params.clone());
    let launches = [over_matrix("clear_places"), claim, over_matrix("fill_places")];
    launches.map(|launch| launch.typed(plan, node, Some(node.inputs[0]))).into()
}

pub(super) fn pool_regions(plan: &Plan, node: &Node, regions: &Regions) -> Launch {
    let images = &plan.tensor(node.inputs[0]).shape;
    let count = plan.tensor(node.outputs[0]).count();
    let params = node.outputs.iter().chain(&node.inputs).fold(Params::default(), |params, &value| params.value(value));
    let params = params.words([count, images[0], images[1], images[2]]).floats([regions.scale]);
    let params = params.divisor(regions.rows).divisor(regions.columns).divisor(images[3]);
    Launch::new(File::Sampling, "pool_regions", count, params)
}
