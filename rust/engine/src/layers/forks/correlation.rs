//! Correlation, from FlowNet: the mean product of each patch of one image with displaced patches of another.
//! Each displacement is a channel of the top.

use ferrocaffe_proto::schema::LayerParameter;

use crate::ir::{self, PoolMethod, Var};
use crate::layers::{Layer, LayerIo, Logic, Pooling, Setup, Tops, axes};
use crate::{Phase, Result, ensure, shape};

/// Each displacement adds to the plan. FlowNetC has 10 to either side.
const MAX_RADIUS: u32 = 20;
const MAX_KERNEL: u32 = 63;

pub struct Correlation {
    /// What is cut off each side of the first image. Padding makes it negative.
    pub margin: isize,
    /// Those along either axis.
    pub displacements: Vec<isize>,
    pub kernel: usize,
    pub stride: usize,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=1)?;
    Logic::lowered(Correlation::of(setup.definition)?)
}

impl Correlation {
    pub fn of(layer: &LayerParameter) -> Result<Self> {
        let param = layer.correlation_param.unwrap_or_default();
        let (kernel, reach, step, pad) = (param.kernel_size(), param.max_displacement(), param.stride_2(), param.pad());
        let is_odd = kernel % 2 == 1 && kernel <= MAX_KERNEL;
        ensure!(is_odd, Definition, "kernel_size is {kernel}, but must be odd and at most {MAX_KERNEL}");
        ensure!(param.max_displacement.is_some(), Definition, "max_displacement is missing");
        ensure!(step > 0 && param.stride_1() > 0, Definition, "stride_1 and stride_2 must be at least 1");
        let radius = reach / step;
        ensure!(radius <= MAX_RADIUS, Definition, "it has {radius} displacements each way; the limit is {MAX_RADIUS}");
        ensure!(pad <= reach.saturating_add(kernel), Definition, "pad {pad} exceeds max_displacement and kernel_size");
        Ok(Self {
            margin: reach as isize - pad as isize,
            displacements: (-(radius as isize)..=radius as isize).map(|index| index * step as isize).collect(),
            kernel: kernel as usize,
            stride: param.stride_1() as usize,
        })
    }

    /// The shape of the part of the first image that is compared, and the averaging of products over its patches.
    fn geometry(&self, io: &LayerIo<'_, '_>) -> Result<([usize; 4], ir::Pooling)> {
        let (first, second) = (io.bottom(0), io.bottom(1));
        ensure!(first.shape() == second.shape(), Shape, "its bottoms differ in shape: {first} and {second}");
        let [items, channels, height, width] = axes::as_images(&first.shape())?;
        let [height, width] = [height, width].map(|size| size.saturating_add_signed(-2 * self.margin));
        let fits = first.count() > 0 && height.min(width) >= self.kernel;
        ensure!(fits, Shape, "the displacements and the kernel leave no pixel of {first}");
        shape::check(&[items, channels.max(self.displacements.len().pow(2)), height, width])?;
        let (kernel, stride) = (Some([self.kernel; 2]), [self.stride; 2]);
        let mean =
            Pooling { method: PoolMethod::Average, kernel, stride, pad: [0; 2], rounds_up: false, phase: Phase::Test };
        Ok(([items, channels, height, width], mean.geometry(&[items, self.displacements.len().pow(2), height, width])?))
    }

    fn is_pointwise(&self) -> bool {
        (self.kernel, self.stride) == (1, 1)
    }

    fn own_start(&self) -> [isize; 4] {
        [0, 0, self.margin, self.margin]
    }

    /// Where the part of the second image begins, for each channel of the top.
    fn starts(&self) -> impl Iterator<Item = [isize; 4]> {
        let along = || self.displacements.iter().map(|displacement| self.margin + displacement);
        along().flat_map(move |top| along().map(move |left| [0, 0, top, left]))
    }
}

impl Layer for Correlation {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (part, mean) = self.geometry(io)?;
        let first = io.bottom(0).window(&self.own_start(), &part);
        let product = |start: [isize; 4]| (first * io.bottom(1).window(&start, &part)).sum_along(&[1]);
        let products = io.builder().concat(&self.starts().map(product).collect::<Vec<_>>(), 1) / part[1] as f32;
        Ok(vec![if self.is_pointwise() { products } else { products.pool(&mean, None).0 }])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let ((part, mean), whole) = (self.geometry(io)?, io.bottom(0).shape());
        let dy = io.top_diff(0) / part[1] as f32;
        let dy = if self.is_pointwise() { dy } else { dy.pool_gradient(&mean, None) };
        let terms = || self.starts().enumerate().map(|(channel, start)| (dy.slice(1, channel, 1), start));
        io.set_bottom_diff(0, || {
            let terms = terms().map(|(dy, start)| io.bottom(1).window(&start, &part) * dy);
            put_back(terms.fold(io.builder().filled(&part, 0.0), |sum, term| sum + term), self.own_start(), &whole)
        });
        io.set_bottom_diff(1, || {
            let first = io.bottom(0).window(&self.own_start(), &part);
            terms().fold(io.bottom(1).zeros_like(), |sum, (dy, start)| sum + put_back(first * dy, start, &whole))
        });
        Ok(())
    }
}

/// The transpose of taking a window.
fn put_back<'g>(part: Var<'g>, start: [isize; 4], whole: &[usize]) -> Var<'g> {
    part.window(&start.map(|offset| -offset), whole)
}
