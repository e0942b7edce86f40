//! Launches that take the mean and the variance of each channel.

use ferrocaffe_engine::ir::{DType, Node, ValueId};
use ferrocaffe_engine::plan::Plan;

use super::{BLOCK, Card, File, Launch, OperandDTypes, Params, Pointer, WARP, pack_width, widest_pack};

const BLOCKS_PER_MULTIPROCESSOR: usize = 3;
const ROWS_PER_THREAD: usize = 8;

/// The channels of a block of `merge_moments`.
const MERGED_CHANNELS: usize = 4;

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
    let params =
        Params::default().pointer(Pointer::Workspace).words([parts, channels]).value(image).words([rows, breadth]);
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
