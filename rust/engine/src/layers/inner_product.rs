//! InnerProduct: a matrix product over the axes from `axis` on, plus a bias.

use super::forks::margins::UnitWeights;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::ir::Var;
use crate::{Result, ensure, shape};

struct InnerProduct {
    axis: i32,
    inputs: usize,
    outputs: usize,
    /// The weights are stored as inputs x outputs.
    transposed: bool,
    /// Each output's weights are divided by their norm.
    normalizes: bool,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.inner_product_param.clone().unwrap_or_default();
    let (axis, outputs, transposed) = (param.axis(), param.num_output() as usize, param.transpose());
    ensure!(outputs > 0, Definition, "num_output must be at least 1");
    let bottom = &setup.bottoms[0];
    let inputs = shape::count(&bottom[shape::axis_index(bottom, axis)?..]);
    let weights = if transposed { vec![inputs, outputs] } else { vec![outputs, inputs] };
    setup.add_param(weights, param.weight_filler.as_ref());
    if param.bias_term() {
        setup.add_param(vec![outputs], param.bias_filler.as_ref());
    }
    Logic::lowered(InnerProduct { axis, inputs, outputs, transposed, normalizes: param.normalize() })
}

impl InnerProduct {
    fn unit_weights<'g>(&self, io: &LayerIo<'_, 'g>) -> Option<UnitWeights<'g>> {
        self.normalizes.then(|| UnitWeights::of(io.param(0), usize::from(!self.transposed)))
    }

    fn weights<'g>(&self, io: &LayerIo<'_, 'g>) -> Var<'g> {
        self.unit_weights(io).map_or_else(|| io.param(0), |unit| unit.values)
    }

    /// The bottom as a matrix, and the axes that make up its rows.
    fn matrix<'g>(&self, bottom: Var<'g>) -> Result<(Var<'g>, Vec<usize>)> {
        let shape = bottom.shape();
        let (rows, columns) = shape.split_at(shape::axis_index(&shape, self.axis)?);
        let (given, needed) = (shape::count(columns), self.inputs);
        ensure!(given == needed, Shape, "a bottom of shape {bottom} has {given} inputs, but the weights take {needed}");
        Ok((bottom.reshape(&[shape::count(rows), needed]), rows.to_vec()))
    }
}

impl Layer for InnerProduct {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, mut top_shape) = self.matrix(io.bottom(0))?;
        top_shape.push(self.outputs);
        Ok(vec![x.matmul(false, self.weights(io), !self.transposed, io.optional_param(1)).reshape(&top_shape)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (x, rows) = self.matrix(io.bottom(0))?;
        let dy = io.top_diff(0).reshape(&[shape::count(&rows), self.outputs]);
        io.set_bottom_diff(0, || dy.matmul(false, self.weights(io), self.transposed, None));
        let (left, right) = if self.transposed { (x, dy) } else { (dy, x) };
        io.add_param_diff(0, || {
            let product = left.matmul(true, right, false, None);
            self.unit_weights(io).map_or(product, |unit| unit.gradient(product))
        });
        io.add_param_diff(1, || dy.sum_per_channel());
        Ok(())
    }
}
