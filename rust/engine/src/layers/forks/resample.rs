//! Resample and Downsample, from FlowNet: resizing with a kernel that widens as the image shrinks.
//!
//! Each axis is a product with a matrix of weights. Those depend only on shapes, so a plan computes them once.

use ferrocaffe_proto::schema::LayerParameter;
use ferrocaffe_proto::schema::resample_parameter::ResampleType;

use crate::ir::{Builder, Var};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::shape::{self, describe};
use crate::{Result, ensure};

pub struct Resample {
    pub kernel: ResampleType,
    antialias: bool,
    /// Downsample puts the first and the last pixels on the bottom's.
    aligns_corners: bool,
    /// A height and a width, or else a factor, unless there is a second bottom.
    size: Option<[usize; 2]>,
    factor: f32,
}

/// Along one axis, output `i` lies at `start + i * step` among the inputs, and the kernel is `reach` times as wide.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub inputs: usize,
    pub outputs: usize,
    pub start: f32,
    pub step: f32,
    pub reach: f32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=2, 1..=1)?;
    setup.set_forced_backward(1, false);
    let layer = Resample::of(setup.definition);
    let is_sized = setup.bottoms.len() == 2 || layer.size.is_some() || layer.factor != 1.0;
    ensure!(is_sized, Definition, "it needs the top's height and width, or a second bottom");
    Logic::lowered(layer)
}

impl Resample {
    pub fn of(layer: &LayerParameter) -> Self {
        let aligns_corners = layer.r#type() == "Downsample";
        let param = layer.resample_param.filter(|_| !aligns_corners).unwrap_or_default();
        let size = match layer.downsample_param.filter(|_| aligns_corners) {
            Some(param) => [param.top_height(), param.top_width()],
            None => [param.height(), param.width()],
        };
        let size = (size != [0; 2]).then(|| size.map(|side| side as usize));
        Self { kernel: param.r#type(), antialias: param.antialias(), aligns_corners, size, factor: param.factor() }
    }

    /// From one height and width to another.
    pub fn samplings(&self, from: [usize; 2], to: [usize; 2]) -> [Sampling; 2] {
        let steps = [0, 1].map(|axis| from[axis] as f32 / to[axis] as f32);
        let widens = self.antialias && steps.iter().any(|&step| step > 1.0);
        [0, 1].map(|axis| {
            let (inputs, outputs) = (from[axis], to[axis]);
            if self.aligns_corners {
                let step = (inputs.max(2) - 1) as f32 / (outputs.max(2) - 1) as f32;
                return Sampling { inputs, outputs, start: 0.0, step, reach: step };
            }
            // The fork starts each axis by the other's step, and its models were trained so.
            let (start, step) = (steps[1 - axis] / 2.0 - 0.5, steps[axis]);
            Sampling { inputs, outputs, start, step, reach: if widens { step } else { 1.0 } }
        })
    }

    fn samplings_in(&self, io: &LayerIo<'_, '_>) -> Result<[Sampling; 2]> {
        let [items, channels, height, width] = axes::as_images(&io.bottom(0).shape())?;
        let to = match io.bottom_count() {
            2 => axes::as_images(&io.bottom(1).shape()).map(|[_, _, height, width]| [height, width])?,
            _ => self.size.unwrap_or([height, width].map(|side| (side as f32 * self.factor) as usize)),
        };
        let from = [height, width];
        ensure!(
            !from.contains(&0) && !to.contains(&0),
            Shape,
            "cannot resize {} to {}",
            describe(&from),
            describe(&to)
        );
        shape::check(&[items, channels, height.max(to[0]), width.max(to[1])])?;
        (0..2).try_for_each(|axis| shape::check(&[from[axis], to[axis]]))?;
        Ok(self.samplings(from, to))
    }

    /// Outputs x inputs.
    fn weights<'g>(&self, builder: &'g Builder, Sampling { inputs, outputs, start, step, reach }: Sampling) -> Var<'g> {
        let [output, input] = [0, 1].map(|axis| builder.coordinate(&[outputs, inputs], axis));
        let centre = output * step + start;
        let distance = (centre - input).abs() / reach;
        let weights = match self.kernel {
            ResampleType::Nearest => return (centre + 0.5).trunc().min((inputs - 1) as f32).equal(input),
            ResampleType::Linear => (1.0 - distance).relu(),
            ResampleType::Cubic => {
                let near = distance.square() * (distance * 1.5 - 2.5) + 1.0;
                let far = distance * (distance * (2.5 - distance * 0.5) - 4.0) + 2.0;
                distance.greater(1.0).select(distance.greater_or_equal(2.0).select(0.0, far), near)
            }
        };
        let total = weights.sum_along(&[1]);
        total.select(weights / total, 0.0)
    }

    /// Multiplies each plane by the weights of both axes, or by their transposes.
    fn apply<'g>(&self, mut x: Var<'g>, samplings: [Sampling; 2], transposed: bool) -> Var<'g> {
        for sampling in samplings.into_iter().rev() {
            let shape = x.shape();
            let rows = x.reshape(&[shape::count(&shape[..3]), shape[3]]);
            let resized = rows.matmul(false, self.weights(x.builder(), sampling), !transposed, None);
            x = resized.reshape(&[shape[0], shape[1], shape[2], resized.shape()[1]]).permute(&[0, 1, 3, 2]);
        }
        x
    }
}

impl Layer for Resample {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![self.apply(io.bottom(0), self.samplings_in(io)?, false)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let samplings = self.samplings_in(io)?;
        io.set_bottom_diff(0, || self.apply(io.top_diff(0), samplings, true));
        io.set_bottom_diff(1, || io.bottom(1).zeros_like());
        Ok(())
    }
}
