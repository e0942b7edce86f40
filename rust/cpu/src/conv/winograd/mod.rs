//! Winograd's convolution for 3x3 and 5x5 filters of stride 1, on tiles of 4x4 outputs.
//!
//! A tile's input and the filter are transformed to `A` x `A` points, where `A` is 6 or 8. At each point the sum over
//! channels is a GEMM, with a quarter or a sixth of the multiplications of direct convolution. The rounding
//! error is a few parts in a million of the result's norm.

mod forward;
mod tiles;
mod transforms;
mod wgrad;

use ferrocaffe_engine::ir::{Axis, Op};

use super::Geometry;
use crate::kernel::{Kernel, Site};
use crate::simd::Vector;

/// The side of a tile of the result.
const TILE: usize = 4;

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
    if !(suits_window(geometry) && pays::<V>(site, geometry)) {
        return None;
    }
    match (geometry.rows.kernel, &site.node.op) {
        (3, Op::ConvolveFilterGradient(_)) => Some(wgrad::compile::<V, 3, 6>(geometry, site.threads)),
        (5, Op::ConvolveFilterGradient(_)) => Some(wgrad::compile::<V, 5, 8>(geometry, site.threads)),
        (3, _) => Some(forward::compile::<V, 3, 6>(site, geometry)),
        (5, _) => Some(forward::compile::<V, 5, 8>(site, geometry)),
        _ => None,
    }
}

/// Compares estimates in the time of one multiply-add of vectors.
fn pays<V: Vector>(site: Site<'_>, geometry: Geometry) -> bool {
    /// What transforming one vector costs for each point, for a tile and for the filter.
    const TILE_TRANSFORM: f64 = 10.0;
    const FILTER_TRANSFORM: f64 = 10.0;
    let Geometry { batch, channels, filters, rows, columns, .. } = geometry;
    let (sources, results, [height, width]) = match site.node.op {
        Op::ConvolveInputGradient(_) => (filters, channels, [rows.input, columns.input]),
        _ => (channels, filters, [rows.output, columns.output]),
    };
    let tiles = (batch * height.div_ceil(TILE) * width.div_ceil(TILE)) as f64;
    let points = ((TILE + rows.kernel - 1) as f64).powi(2);
    let [source_vectors, result_vectors] = [sources, results].map(|size| size.div_ceil(V::LANES) as f64);
    let products = sources as f64 * result_vectors;
    let transforms = tiles * (source_vectors + result_vectors) * TILE_TRANSFORM + products * FILTER_TRANSFORM;
    let direct = geometry.output_pixels() as f64 * geometry.taps() as f64 * products;
    sources >= MIN_SOURCES && points * (tiles * products + transforms) < 0.8 * direct
}
