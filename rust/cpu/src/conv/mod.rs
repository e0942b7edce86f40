//! Convolution of channels-last images, and its gradients: dgrad for the input, wgrad for the filter.

mod depthwise;
mod depthwise_3x3;
mod depthwise_bands;
mod depthwise_tiles;
mod direct;
mod few_pixels;
mod filter;
mod im2col;
mod partition;
mod small_groups;
mod sparse;
mod sweep;
mod wgrad;
mod winograd;

use ferrocaffe_engine::ir::{Axis, Convolution, Op};

use crate::kernel::{Kernel, LINE, Site};
use crate::simd::Vector;
pub use im2col::rearrange;
use sweep::Sweep;
pub use winograd::of_bf16 as winograd_of_bf16;

/// A convolution with two spatial axes.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub batch: usize,
    pub groups: usize,
    /// The input channels of one group.
    pub channels: usize,
    /// The output channels of one group.
    pub filters: usize,
    pub rows: Axis,
    pub columns: Axis,
}

impl Geometry {
    fn new(convolution: &Convolution) -> Option<Self> {
        let &Convolution { batch, channels, filters, groups, .. } = convolution;
        let [rows, columns] = convolution.axes[..].try_into().ok()?;
        Some(Self { batch, groups, channels: channels / groups, filters: filters / groups, rows, columns })
    }

    fn taps(&self) -> usize {
        self.rows.kernel * self.columns.kernel
    }

    fn output_pixels(&self) -> usize {
        self.batch * self.rows.output * self.columns.output
    }

    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.channels == 1 && self.filters == 1
    }

    /// About how long the multiply-adds take.
    fn cycles<V: Vector>(&self) -> usize {
        let vectors = self.groups * self.filters.div_ceil(V::LANES);
        (self.output_pixels() * vectors).saturating_mul(self.channels * self.taps() + 8) / 2
    }
}

/// Whether a forward pass is best done by a kernel that can take a few rows at a time.
pub fn goes_by_rows(convolution: &Convolution) -> bool {
    Geometry::new(convolution).is_some_and(|geometry| {
        geometry.channels < LINE && small_groups::suits(geometry) || !winograd::is_possible(geometry)
    })
}

/// The kernel for a convolution or one of its gradients, if there is one for its geometry.
pub fn compile<V: Vector>(site: Site<'_>) -> Option<Box<dyn Kernel>> {
    let convolution = site.node.op.convolution()?;
    let Some(geometry) = Geometry::new(convolution) else { return Some(im2col::convolve::<V>(site, convolution)) };
    // Winograd's method is as fast once a group fills two vectors.
    let has_small_groups =
        small_groups::suits(geometry) && (geometry.channels <= V::LANES || !winograd::is_possible(geometry));
    if has_small_groups && matches!(site.node.op, Op::Convolve(_)) {
        return Some(small_groups::compile::<V>(geometry, site.threads));
    }
    if let Some(kernel) = winograd::compile::<V>(site, geometry) {
        return Some(kernel);
    }
    let sweep = match site.node.op {
        Op::Convolve(_) if few_pixels::suits(site, geometry) => {
            return Some(match sparse::suits::<V>(site, geometry) {
                true => sparse::compile::<V>(geometry, site.threads, false),
                false => few_pixels::compile::<V>(geometry),
            });
        }
        Op::Convolve(_) => Sweep::forward(&geometry),
        Op::ConvolveInputGradient(_) => Sweep::dgrad(&geometry),
        _ if geometry.is_depthwise() => return Some(depthwise::wgrad::<V>(geometry, site.threads)),
        _ => return wgrad::compile::<V>(geometry, site.threads),
    };
    Some(match geometry.is_depthwise() {
        true => depthwise::compile::<V>(geometry, sweep),
        false => direct::compile::<V>(site, geometry, sweep),
    })
}
