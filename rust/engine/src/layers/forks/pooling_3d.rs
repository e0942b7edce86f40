//! Pooling3D, from C3D: pooling of each frame, and then of each pixel through time.

use ferrocaffe_proto::schema::{LayerParameter, PoolingParameter};

use crate::ir::{self, PoolMethod};
use crate::layers::{Layer, LayerIo, Logic, Pooling, Setup, Tops};
use crate::{Result, ensure};

const ARGMAX: [&str; 2] = ["argmax in space", "argmax in time"];

pub struct Pooling3d([Pooling; 2]);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(Pooling3d::of(setup.definition)?)
}

impl Pooling3d {
    pub fn of(layer: &LayerParameter) -> Result<Self> {
        let param = layer.pooling_param.unwrap_or_default();
        let (depth, stride) = (param.kernel_depth() as usize, param.temporal_stride() as usize);
        ensure!(depth > 0 && stride > 0, Definition, "kernel_depth and temporal_stride must be at least 1");
        let space =
            Pooling::new(&PoolingParameter { kernel_depth: None, temporal_stride: None, ..param }, layer.phase())?;
        ensure!(space.method != PoolMethod::Stochastic, Definition, "it takes only MAX and AVE");
        let time = Pooling { kernel: Some([depth, 1]), stride: [stride, 1], pad: [0; 2], ..space };
        Ok(Self([space, time]))
    }

    /// The pooling in space, and that in time.
    pub fn geometries(&self, bottom: &[usize]) -> Result<[ir::Pooling; 2]> {
        let [items, channels, length, height, width] = super::as_clips(bottom)?;
        let space = self.0[0].geometry(&[items * channels * length, 1, height, width])?;
        let pixels = space.rows.output.saturating_mul(space.columns.output);
        Ok([space, self.0[1].geometry(&[items * channels, 1, length, pixels])?])
    }
}

impl Layer for Pooling3d {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (mut x, bottom) = (io.bottom(0), io.bottom(0).shape());
        let geometries @ [space, time] = self.geometries(&bottom)?;
        for (geometry, name) in geometries.iter().zip(ARGMAX) {
            let (pooled, argmax) = x.reshape(&geometry.input_shape()).pool(geometry, None);
            if let Some(argmax) = argmax {
                io.save(name, argmax);
            }
            x = pooled;
        }
        Ok(vec![x.reshape(&[bottom[0], bottom[1], time.rows.output, space.rows.output, space.columns.output])])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let mut diff = io.top_diff(0);
        for (geometry, name) in self.geometries(&io.bottom(0).shape())?.iter().zip(ARGMAX).rev() {
            let argmax = (geometry.method == PoolMethod::Max).then(|| io.saved(name));
            diff = diff.reshape(&geometry.output_shape()).pool_gradient(geometry, argmax);
        }
        io.set_bottom_diff(0, || diff);
        Ok(())
    }
}
