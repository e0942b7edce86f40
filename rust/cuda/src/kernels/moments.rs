//! Launches that take the mean and the variance of each channel, or merge partial ones and partial sums.

use ferrocaffe_engine::ir::{DType, Node, Parts, ValueId};
use ferrocaffe_engine::plan::{Fusions, Plan};

use super::{BLOCK, Card, File, Launch, OperandDTypes, Params, Pointer, WARP, pack_width, widest_pack};

const BLOCKS_PER_MULTIPROCESSOR: usize = 3;
const ROWS_PER_THREAD: usize = 8;

/// The channels of a block of `merge_moments`, and of `merge_sums`.
const MERGED_CHANNELS: usize = 4;
const MERGED_SUMS: usize = 8;

impl Launch {
    /// These kernels read only the image, so the other operands' types must not make a new source.
    fn reading(mut self, plan: &Plan, node: &Node, image: ValueId) -> Self {
        let first = plan.tensor(image).dtype;
        self.source.dtypes = OperandDTypes { first, is_fp16: first == DType::F16, ..OperandDTypes::all(DType::F32) };
        self.source.wide = widest_pack(plan, node);
        self
    }
}

/// The launches for the moments of a node, which read its image from memory; none if it has no moments.
pub fn launches(plan: &Plan, node: &Node, card: &Card) -> Vec<Launch> {
    let Some([image, mean, _]) = node.moments() else { return Vec::new() };
    let channels = plan.tensor(mean).count();
    let rows = plan.tensor(image).count() / channels;
    let width = pack_width(widest_pack(plan, node), &[channels]);
    let breadth = (channels / width).next_power_of_two().min(WARP / 2);
    let columns = (channels / width).div_ceil(breadth);
    let useful = rows / (BLOCK / breadth * ROWS_PER_THREAD);
    let parts = (card.multiprocessors * BLOCKS_PER_MULTIPROCESSOR / columns).min(useful).max(1);
    let params = Params::default().pointer(Pointer::Workspace).words([parts, channels]).value(image).words([
        rows,
        plan.tensor(image).pitch(),
        breadth,
    ]);
    let mut launch = Launch::packed(File::Moments, "part_moments", width, 0, params).reading(plan, node, image);
    launch.grid = [columns as u32, parts as u32];
    [launch].into_iter().chain(merge(plan, node, parts)).collect()
}

/// The launch that merges the moments of so many parts of a node's image.
pub(super) fn merge(plan: &Plan, node: &Node, parts: usize) -> Option<Launch> {
    let [image, mean, variance] = node.moments()?;
    let channels = plan.tensor(mean).count();
    let params = Params::default().pointer(Pointer::Workspace).words([parts, channels]).value(mean).value(variance);
    let params = params.floats([(plan.tensor(image).count() / channels) as f32]);
    let threads = channels.div_ceil(MERGED_CHANNELS) * BLOCK;
    let mut launch = Launch::new(File::Moments, "merge_moments", threads, params).reading(plan, node, image);
    launch.workspace_bytes = parts * (2 * channels + 1) * size_of::<f32>();
    Some(launch)
}

/// The launch that merges a step's moments or sums, of which a kernel has left so many parts in the workspace.
pub(super) fn merge_parts(plan: &Plan, step: Parts<'_>, parts: usize) -> Option<Launch> {
    let sums = match step.post_op {
        Some(post_op) if post_op.moments().is_none() => post_op,
        post_op => return merge(plan, post_op.unwrap_or(step.main), parts),
    };
    let channels = plan.tensor(sums.outputs[0]).count();
    let results = (0..Fusions::MAX_SUMS).map(|index| sums.outputs.get(index).copied());
    let params = results.fold(Params::default().pointer(Pointer::Workspace), Params::optional);
    let params = params.optional(sums.epilogue.addend).words([parts, channels]);
    let mut launch = Launch::new(File::Moments, "merge_sums", 0, params).reading(plan, sums, step.main.outputs[0]);
    launch.grid = [channels.div_ceil(MERGED_SUMS) as u32, sums.outputs.len() as u32];
    launch.workspace_bytes = parts * sums.outputs.len() * channels * size_of::<f32>();
    Some(launch)
}
