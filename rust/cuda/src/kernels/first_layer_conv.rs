//! The launch of a first layer that reads its input in Caffe's layout.

use ferrocaffe_engine::ir::{Axis, Convolution, Node};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::implicit_gemm::MAX_EXTENT;
use super::{File, Launch, Params};

/// As in `first_layer_conv.cu`.
const SIDE: usize = 16;
const SLICE: usize = 8;

/// The filters of a block.
const NARROW: usize = 32;
const WIDE: usize = 64;

/// Every card with tensor cores for TF32 gives a block this much.
const MAX_SHARED_BYTES: usize = 99 << 10;

/// The input pixels under a tile, along one axis.
fn patch_side(axis: &Axis) -> usize {
    shape::count(&[SIDE - 1, axis.stride]).saturating_add(axis.kernel)
}

fn patch_size(geometry: &Convolution) -> usize {
    shape::count(&[geometry.channels, patch_side(&geometry.axes[0]), patch_side(&geometry.axes[1])])
}

fn depth(geometry: &Convolution) -> usize {
    geometry.channels * geometry.taps()
}

/// The shared memory for the weights, the offset of each tap, and two patches.
fn shared_bytes(geometry: &Convolution, filters: usize) -> usize {
    (depth(geometry).next_multiple_of(SLICE) * (filters + SLICE + 1) + 2 * patch_size(geometry)) * size_of::<f32>()
}

/// Whether the kernel can do an undilated convolution with two axes and one group.
pub(crate) fn can_convolve_planes(geometry: &Convolution) -> bool {
    geometry.filters.is_multiple_of(4)
        && geometry.filters.div_ceil(NARROW) <= usize::from(u16::MAX)
        && geometry.axes.iter().all(|axis| axis.input + 2 * axis.pad < MAX_EXTENT)
        && patch_size(geometry) < MAX_SHARED_BYTES
        && shared_bytes(geometry, NARROW) <= MAX_SHARED_BYTES
}

pub(super) fn convolve(plan: &Plan, node: &Node, geometry: &Convolution, multiprocessors: usize) -> Launch {
    let (axes, filters) = ([geometry.axes[0], geometry.axes[1]], geometry.filters);
    let [row_tiles, column_tiles] = axes.map(|axis| axis.output.div_ceil(SIDE));
    let tiles = geometry.batch * row_tiles * column_tiles;
    // Narrow blocks fill the card sooner.
    let is_wide = filters.next_multiple_of(NARROW).is_multiple_of(WIDE)
        && tiles >= multiprocessors
        && shared_bytes(geometry, WIDE) <= MAX_SHARED_BYTES;
    let tile_filters = if is_wide { WIDE } else { NARROW };
    let filter_tiles = filters.div_ceil(tile_filters);

    let params = Params::default().output(plan, node).value(node.inputs[0]).value(node.inputs[1]);
    let params =
        params.words([super::is_readable_early(plan, node, node.inputs[1]).into(), geometry.channels, filters]);
    let params = params.words([tiles, patch_size(geometry)]).divisor(depth(geometry));
    let params = params.divisor(row_tiles).divisor(column_tiles);
    let params = axes.iter().fold(params, |params, axis| params.divisor(patch_side(axis)));
    let mut launch = Launch::new(File::FirstLayerConv, "first_layer_conv", 0, axes.iter().fold(params, Params::axis));
    // Only as many blocks as are resident at once, since each starts by arranging its weights.
    launch.grid = [tiles.min((2 * multiprocessors / filter_tiles).max(1)) as u32, filter_tiles as u32];
    launch.shared_bytes = shared_bytes(geometry, tile_filters);
    launch.source.generated = format!("constexpr u32 FILTERS = {tile_filters};\n");
    launch
}
