//! SPP: pools an image of any size into 1, 4, 16 and more bins, and joins the levels.

use ferrocaffe_proto::schema::spp_parameter::PoolMethod as Method;

use super::pooling::Pooling;
use super::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::ir::{self, PoolMethod, Var};
use crate::shape::{self, describe};
use crate::{Phase, Result, ensure};

struct Pyramid {
    height: u32,
    method: PoolMethod,
    phase: Phase,
}

/// One level, and where its bins lie in a row of the top.
struct Level {
    pooling: Pooling,
    geometry: ir::Pooling,
    start: usize,
    width: usize,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.spp_param.unwrap_or_default();
    ensure!(param.pyramid_height() > 0, Definition, "pyramid_height must be at least 1");
    let method = match param.pool() {
        Method::Max => PoolMethod::Max,
        Method::Ave => PoolMethod::Average,
        Method::Stochastic => PoolMethod::Stochastic,
    };
    Logic::lowered(Pyramid { height: param.pyramid_height(), method, phase: setup.phase() })
}

impl Pyramid {
    /// The levels, and the shape of all their bins side by side.
    fn levels(&self, bottom: &[usize]) -> Result<(Vec<Level>, [usize; 2])> {
        let [items, _, sizes @ ..] = axes::as_images(bottom)?;
        let (mut levels, mut start) = (Vec::new(), 0);
        for level in 0..self.height {
            let bins = 1_usize << level;
            let kernel = sizes.map(|size| size.div_ceil(bins));
            let pad = [0, 1].map(|axis| (kernel[axis] * bins - sizes[axis]).div_ceil(2));
            let fits = pad[0] < kernel[0] && pad[1] < kernel[1];
            ensure!(fits, Shape, "an image of {} is too small for {bins}x{bins} bins", describe(&sizes));
            let (method, phase) = (self.method, self.phase);
            let pooling = Pooling { method, kernel: Some(kernel), stride: kernel, pad, rounds_up: true, phase };
            let geometry = pooling.geometry(bottom)?;
            let width = shape::count(&geometry.output_shape()[1..]);
            levels.push(Level { pooling, geometry, start, width });
            start += width;
        }
        Ok((levels, [items, start]))
    }
}

impl Level {
    fn part_of<'g>(&self, all: Var<'g>) -> Var<'g> {
        all.slice(1, self.start, self.width).reshape(&self.geometry.output_shape())
    }
}

impl Layer for Pyramid {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        let (levels, all @ [items, _]) = self.levels(&x.shape())?;
        let (mut bins, mut argmax) = (Vec::new(), Vec::new());
        for level in &levels {
            let (pooled, indices) = level.pooling.apply(x, &level.geometry, || level.part_of(io.random(&all)));
            // As in Caffe, a single level stays an image.
            bins.push(if self.height == 1 { pooled } else { pooled.reshape(&[items, level.width]) });
            argmax.extend(indices.map(|indices| indices.reshape(&[items, level.width])));
        }
        if !argmax.is_empty() {
            io.save("argmax", io.builder().concat(&argmax, 1));
        }
        Ok(vec![io.builder().concat(&bins, 1)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        if !io.needs_bottom_diff(0) {
            return Ok(());
        }
        let (levels, all) = self.levels(&io.bottom(0).shape())?;
        let (dy, mut sum) = (io.top_diff(0).reshape(&all), io.bottom(0).zeros_like());
        for level in &levels {
            let argmax = || level.part_of(io.saved("argmax"));
            sum = sum + level.pooling.gradient(level.part_of(dy), &level.geometry, argmax)?;
        }
        io.set_bottom_diff(0, || sum);
        Ok(())
    }
}
