//! Pooling: maximum, average or stochastic, with Caffe's rounding of the output size.

use ferrocaffe_proto::schema::pooling_parameter::{PoolMethod as Method, RoundMode};
use ferrocaffe_proto::schema::{Phase, PoolingParameter};

use super::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::ir::{self, Axis, PoolMethod, Var};
use crate::shape::{self, describe};
use crate::{Result, ensure, error};

/// The settings of `pooling_param`, checked and given for each axis.
pub struct Pooling {
    pub method: PoolMethod,
    /// `None` for the whole image.
    pub kernel: Option<[usize; 2]>,
    pub stride: [usize; 2],
    pub pad: [usize; 2],
    pub rounds_up: bool,
    pub phase: Phase,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.pooling_param.unwrap_or_default();
    setup.expect(1..=1, 1..=if param.pool() == Method::Max { 2 } else { 1 })?;
    Logic::lowered(Pooling::new(&param, setup.phase())?)
}

fn pair(name: &str, both: Option<u32>, height: Option<u32>, width: Option<u32>) -> Result<Option<[usize; 2]>> {
    Ok(axes::pair(name, both, height, width)?.map(|sizes| sizes.map(|size| size as usize)))
}

impl Pooling {
    pub fn new(param: &PoolingParameter, phase: Phase) -> Result<Self> {
        let temporal = param.kernel_depth.or(param.temporal_stride);
        ensure!(temporal.is_none(), Definition, "only Pooling3D takes kernel_depth and temporal_stride");
        let method = match param.pool() {
            Method::Max => PoolMethod::Max,
            Method::Ave => PoolMethod::Average,
            Method::Stochastic => PoolMethod::Stochastic,
        };
        let kernel = pair("kernel_size", param.kernel_size, param.kernel_h, param.kernel_w)?;
        let stride = pair("stride", param.stride, param.stride_h, param.stride_w)?.unwrap_or([1; 2]);
        let pad = pair("pad", param.pad, param.pad_h, param.pad_w)?.unwrap_or([0; 2]);
        ensure!(!stride.contains(&0), Definition, "the stride is {}, but must be at least 1", describe(&stride));
        if param.global_pooling() {
            let plain = kernel.is_none() && stride == [1; 2] && pad == [0; 2];
            ensure!(plain, Definition, "global pooling takes no kernel size, stride or padding");
        } else {
            let kernel = kernel.ok_or_else(|| error!(Definition, "kernel_size is missing"))?;
            let (size, padding) = (describe(&kernel), describe(&pad));
            ensure!(
                pad[0] < kernel[0] && pad[1] < kernel[1],
                Definition,
                "the kernel {size} must exceed the padding {padding}"
            );
        }
        ensure!(method != PoolMethod::Stochastic || pad == [0; 2], Definition, "stochastic pooling takes no padding");
        let rounds_up = param.ceil_mode.unwrap_or(param.round_mode() == RoundMode::Ceil);
        let agree = param.round_mode.is_none() || rounds_up == (param.round_mode() == RoundMode::Ceil);
        ensure!(agree, Definition, "ceil_mode contradicts round_mode");
        Ok(Self { method, kernel, stride, pad, rounds_up, phase })
    }

    pub fn geometry(&self, bottom: &[usize]) -> Result<ir::Pooling> {
        let [batch, channels, height, width] = axes::as_images(bottom)?;
        let kernel = self.kernel.unwrap_or([height, width]);
        let misfit = || error!(Shape, "the kernel {} does not fit the input {}", describe(&kernel), describe(bottom));
        let rows = self.axis(0, height, kernel[0]).ok_or_else(misfit)?;
        let columns = self.axis(1, width, kernel[1]).ok_or_else(misfit)?;
        shape::check(&kernel).map_err(|_| misfit())?;
        Ok(ir::Pooling { method: self.method, batch, channels, rows, columns })
    }

    fn axis(&self, index: usize, input: usize, kernel: usize) -> Option<Axis> {
        let (stride, pad) = (self.stride[index], self.pad[index]);
        // Rounding up lets a window overhang by less than one stride, even the first.
        let reach = input + 2 * pad + if self.rounds_up { stride - 1 } else { 0 };
        let mut output = reach.checked_sub(kernel)? / stride + 1;
        if self.pad != [0; 2] && (output - 1) * stride >= input + pad {
            output -= 1;
        }
        let sane = input > 0 && output > 0 && reach <= shape::MAX_COUNT;
        sane.then_some(Axis { input, output, kernel, stride, pad, dilation: 1 })
    }

    /// The pooled values, and the argmax if any are chosen. Stochastic pooling asks for fractions in training.
    pub fn apply<'g>(
        &self,
        x: Var<'g>,
        geometry: &ir::Pooling,
        fractions: impl FnOnce() -> Var<'g>,
    ) -> (Var<'g>, Option<Var<'g>>) {
        match (self.method, self.phase) {
            (PoolMethod::Stochastic, Phase::Test) => (expected_draw(x, geometry), None),
            (method, _) => x.pool(geometry, (method == PoolMethod::Stochastic).then(fractions)),
        }
    }

    pub fn gradient<'g>(
        &self,
        dy: Var<'g>,
        geometry: &ir::Pooling,
        argmax: impl FnOnce() -> Var<'g>,
    ) -> Result<Var<'g>> {
        let drawn = self.method != PoolMethod::Stochastic || self.phase == Phase::Train;
        ensure!(drawn, Definition, "stochastic pooling has no gradient in the TEST phase");
        Ok(dy.pool_gradient(geometry, (self.method != PoolMethod::Average).then(argmax)))
    }
}

impl Layer for Pooling {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let geometry = self.geometry(&io.bottom(0).shape())?;
        let (pooled, argmax) = self.apply(io.bottom(0), &geometry, || io.random(&geometry.output_shape()));
        let argmax = argmax.map(|argmax| io.save("argmax", argmax));
        let positions = argmax.filter(|_| io.top_count() > 1).map(|argmax| positions_in_plane(argmax, &geometry));
        Ok([pooled].into_iter().chain(positions).collect())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        if io.needs_bottom_diff(0) {
            let dx = self.gradient(io.top_diff(0), &self.geometry(&io.bottom(0).shape())?, || io.saved("argmax"))?;
            io.set_bottom_diff(0, || dx);
        }
        Ok(())
    }
}

/// The mean of what stochastic pooling would draw: the sum of squares over the sum.
fn expected_draw<'g>(x: Var<'g>, geometry: &ir::Pooling) -> Var<'g> {
    let average = |values: Var<'g>| values.pool(&ir::Pooling { method: PoolMethod::Average, ..*geometry }, None).0;
    average(x.square()) / (average(x) + f32::MIN_POSITIVE)
}

/// Each winner as an index into its input plane, or -1 for none.
fn positions_in_plane<'g>(argmax: Var<'g>, geometry: &ir::Pooling) -> Var<'g> {
    let ir::Pooling { rows, columns, .. } = *geometry;
    let start =
        |axis: Axis, index| argmax.builder().coordinate(&argmax.shape(), index) * axis.stride as f32 - axis.pad as f32;
    let tap_row = ((argmax + 0.5) / columns.kernel as f32).trunc();
    let tap_column = argmax - tap_row * columns.kernel as f32;
    let position = (start(rows, 2) + tap_row) * columns.input as f32 + start(columns, 3) + tap_column;
    argmax.equal(geometry.taps() as f32).select(-1.0, position)
}
