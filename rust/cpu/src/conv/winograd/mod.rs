//! Winograd's convolution for 3x3 and 5x5 filters of stride 1.
//!
//! A tile's input and the filter are transformed to `A` x `A` points. At each point the sum over channels is a GEMM, with
//! a quarter to four ninths of the multiplications of direct convolution. More points amplify rounding errors more, so
//! tiles are only as large as keeps those within 1.5 times direct convolution's: F(4x4, 5x5) would have five times.

mod few_tiles;
mod forward;
mod output;
mod tiles;
mod transforms;
mod wgrad;

use ferrocaffe_engine::ir::{Axis, DType, Op};

use super::Geometry;
use crate::kernel::{Kernel, Site};
use crate::simd::{Extension, Vector};

/// With fewer source channels, the transforms cost more than they save.
const MIN_SOURCES: usize = 8;

fn suits_window(Geometry { rows, columns, .. }: Geometry) -> bool {
    let is_dense = |axis: Axis| axis.stride == 1 && axis.dilation == 1 && axis.pad < axis.kernel;
    is_dense(rows) && is_dense(columns) && rows.kernel == columns.kernel && matches!(rows.kernel, 3 | 5)
}

/// Whether a forward pass may use Winograd's method.
pub fn is_possible(geometry: Geometry) -> bool {
    suits_window(geometry) && geometry.channels >= MIN_SOURCES
}

/// The kernel, if the geometry allows one and it promises to be faster than direct convolution.
pub fn compile<V: Vector>(site: Site<'_>, geometry: Geometry) -> Option<Box<dyn Kernel>> {
    let sources = match site.node.op {
        Op::Convolve(_) => geometry.channels,
        Op::ConvolveInputGradient(_) => geometry.filters,
        _ => usize::MAX,
    };
    // The fewer channels a direct sum has, the more exact it is, and the harder to match. Wgrad sums over pixels.
    let tile = match (geometry.rows.kernel, if V::HAS_FMA { sources } else { sources / 2 }) {
        (3, 64..) => 4,
        (3, _) | (_, 16..) => 2,
        _ => return None,
    };
    let is_forward = matches!(site.node.op, Op::Convolve(_));
    if suits_window(geometry) && tile == 4 && is_forward && few_tiles::suits::<V>(site, geometry) {
        return Some(few_tiles::compile::<V>(site, geometry));
    }
    if !(suits_window(geometry) && pays::<V>(site, geometry, tile)) {
        return None;
    }
    Some(match (tile, geometry.rows.kernel, &site.node.op) {
        (4, _, Op::ConvolveFilterGradient(_)) => wgrad::compile::<V, 4, 3, 6>(geometry, site.threads),
        (_, _, Op::ConvolveFilterGradient(_)) => wgrad::compile::<V, 2, 5, 6>(geometry, site.threads),
        (4, _, _) => forward::compile::<V, 4, 3, 6, false>(site, geometry),
        (_, 3, _) => forward::compile::<V, 2, 3, 4, false>(site, geometry),
        _ => forward::compile::<V, 2, 5, 6, false>(site, geometry),
    })
}

/// The kernel for a forward pass over bf16, if it suits. Without AMX, products in bf16 are at most twice as fast as in
/// f32, and F(4x4, 3x3) in f32 needs a quarter of them.
pub fn of_bf16<V: Vector>(site: Site<'_>) -> Option<Box<dyn Kernel>> {
    /// With fewer, the transformed filter takes too long to fetch.
    const MIN_TILES: usize = 48;
    let geometry @ Geometry { batch, channels, filters, rows, columns, .. } =
        Geometry::new(site.node.op.convolution()?)?;
    let tiles = batch * rows.output.div_ceil(4) * columns.output.div_ceil(4);
    let suits = (site.input(0).dtype, site.extension) == (DType::Bf16, Extension::Bf16)
        && site.node.epilogue.gate.is_none()
        && (suits_window(geometry) && rows.kernel == 3 && channels >= 64 && filters >= 32)
        && (tiles >= MIN_TILES && 3 * geometry.output_pixels() > 2 * 16 * tiles);
    if const { V::LANES == 16 } && suits { Some(forward::compile::<V, 4, 3, 6, true>(site, geometry)) } else { None }
}

/// Compares estimates in the time of one multiply-add of vectors.
fn pays<V: Vector>(site: Site<'_>, geometry: Geometry, tile: usize) -> bool {
    /// What transforming one vector costs for each point, for a tile and for the filter.
    const TILE_TRANSFORM: f64 = 10.0;
    const FILTER_TRANSFORM: f64 = 10.0;
    let Geometry { batch, channels, filters, rows, columns, .. } = geometry;
    let (sources, results, [height, width]) = match site.node.op {
        Op::ConvolveInputGradient(_) => (filters, channels, [rows.input, columns.input]),
        _ => (channels, filters, [rows.output, columns.output]),
    };
    let tiles = (batch * height.div_ceil(tile) * width.div_ceil(tile)) as f64;
    let points = ((tile + rows.kernel - 1) as f64).powi(2);
    let [source_vectors, result_vectors] = [sources, results].map(|size| size.div_ceil(V::LANES) as f64);
    let products = sources as f64 * result_vectors;
    let transforms = tiles * (source_vectors + result_vectors) * TILE_TRANSFORM + products * FILTER_TRANSFORM;
    let direct = geometry.output_pixels() as f64 * geometry.taps() as f64 * products;
    sources >= MIN_SOURCES && points * (tiles * products + transforms) < 0.8 * direct
}
