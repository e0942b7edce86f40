//! Eltwise: the weighted sum, the product or the maximum of bottoms of one shape.

use ferrocaffe_proto::schema::eltwise_parameter::EltwiseOp;

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::ir::Var;
use crate::{Result, ensure};

/// One coefficient for each bottom.
struct Sum(Vec<f32>);
struct Product;
struct Maximum;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.eltwise_param.clone().unwrap_or_default();
    // FlowNet's fork scales a blob this way.
    let scales_one = param.operation() == EltwiseOp::Sum && param.coeff.len() == 1;
    setup.expect(if scales_one { 1.. } else { 2.. }, 1..=1)?;
    let (given, bottoms) = (param.coeff.len(), setup.bottoms.len());
    ensure!(given == 0 || given == bottoms, Definition, "coeff is given {given} times for {bottoms} bottoms");
    match param.operation() {
        EltwiseOp::Sum => Logic::lowered(Sum(if given == 0 { vec![1.0; bottoms] } else { param.coeff })),
        EltwiseOp::Max => Logic::lowered(Maximum),
        EltwiseOp::Prod => {
            ensure!(given == 0, Definition, "a product takes no coeff");
            Logic::lowered(Product)
        }
    }
}

fn operands<'g>(io: &LayerIo<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let (bottoms, first) = (io.bottoms(), io.bottom(0));
    for (index, other) in bottoms.iter().enumerate() {
        ensure!(other.shape() == first.shape(), Shape, "bottom 0 has shape {first}, but bottom {index} has {other}");
    }
    Ok(bottoms)
}

impl Layer for Sum {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let operands = operands(io)?;
        let term = |index: usize| operands[index] * self.0[index];
        Ok(vec![(1..operands.len()).fold(term(0), |sum, index| sum + term(index))])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        for (index, &coefficient) in self.0.iter().enumerate() {
            io.set_bottom_diff(index, || io.top_diff(0) * coefficient);
        }
        Ok(())
    }
}

impl Layer for Product {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![operands(io)?[1..].iter().fold(io.bottom(0), |product, &factor| product * factor)])
    }

    /// Products from both ends need no division, so a zero factor does no harm.
    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let factors = io.bottoms();
        let mut before = vec![io.top_diff(0)];
        (1..factors.len()).for_each(|index| before.push(before[index - 1] * factors[index - 1]));
        let mut after: Option<Var<'_>> = None;
        for (index, &factor) in factors.iter().enumerate().rev() {
            io.set_bottom_diff(index, || after.map_or(before[index], |after| before[index] * after));
            after = Some(after.map_or(factor, |after| after * factor));
        }
        Ok(())
    }
}

impl Layer for Maximum {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let operands = operands(io)?;
        // As in Caffe, the second bottom wins a tie with the first, and then the earlier one wins.
        let first_wins = operands[0].greater(operands[1]);
        let (mut best, mut argmax) = (first_wins.select(operands[0], operands[1]), 1.0 - first_wins);
        for (index, &next) in operands.iter().enumerate().skip(2) {
            (best, argmax) = (best.max(next), next.greater(best).select(index as f32, argmax));
        }
        io.save("argmax", argmax);
        Ok(vec![best])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        for index in 0..io.bottom_count() {
            io.set_bottom_diff(index, || io.saved("argmax").equal(index as f32).select(io.top_diff(0), 0.0));
        }
        Ok(())
    }
}
