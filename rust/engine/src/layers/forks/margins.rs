//! The margins of face recognition: SphereFace's MarginInnerProduct, and AM-Softmax's LabelSpecificAdd.

use std::f32::consts::PI;

use ferrocaffe_proto::schema::MarginInnerProductParameter;

use crate::ir::Var;
use crate::layers::labels::Labels;
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Phase, Result, ensure, shape};

/// Keeps the norm of zeros from being 0.
const EPSILON: f32 = 1e-12;

/// Weights, each output's divided by their norm.
pub(in crate::layers) struct UnitWeights<'g> {
    pub values: Var<'g>,
    inverse_norms: Var<'g>,
}

impl<'g> UnitWeights<'g> {
    /// `axis` is that of the inputs.
    pub fn of(weights: Var<'g>, axis: usize) -> Self {
        let inverse_norms = 1.0 / (weights.square().sum_along(&[axis]) + EPSILON).sqrt();
        Self { values: weights * inverse_norms, inverse_norms }
    }

    /// The weights' gradient, from that of the values.
    pub fn gradient(&self, of_values: Var<'g>) -> Var<'g> {
        (of_values - self.values * (of_values * self.values).sum_to(&self.inverse_norms.shape())) * self.inverse_norms
    }
}

/// The count of the axes before `axis`, and of the rest.
pub(super) fn as_matrix(shape: &[usize], axis: i32) -> Result<[usize; 2]> {
    let (rows, columns) = shape.split_at(shape::axis_index(shape, axis)?);
    Ok([rows, columns].map(shape::count))
}

/// The two bottoms of a layer whose parameter has a row for each class.
pub(super) fn features_and_labels<'g>(io: &LayerIo<'_, 'g>, axis: i32) -> Result<(Var<'g>, Labels<'g>)> {
    let (x, rows) = (io.bottom(0), io.param(0).shape());
    let ([items, given], needed) = (as_matrix(&x.shape(), axis)?, rows[1]);
    ensure!(given == needed, Shape, "a bottom of shape {x} has {given} inputs, but the weights take {needed}");
    Ok((x.reshape(&[items, given]), Labels::new(io.bottom(1), &[items, rows[0]], 1, None)?))
}

pub(super) fn create_inner_product(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=2)?;
    setup.set_forced_backward(1, false);
    let param = setup.definition.margin_inner_product_param.clone().unwrap_or_default();
    ensure!(param.num_output() > 0, Definition, "num_output must be at least 1");
    let [_, inputs] = as_matrix(&setup.bottoms[0], param.axis())?;
    setup.add_param(vec![param.num_output() as usize, inputs], param.weight_filler.as_ref());
    Logic::lowered(param)
}

/// The paper's ψ of an angle that has this cosine, which falls like the cosine of a multiple of it, and ψ's slope.
fn widened(cosine: Var<'_>, multiple: i32) -> [Var<'_>; 2] {
    let builder = cosine.builder();
    let (mut before, mut now) = ([builder.constant(1.0), builder.constant(0.0)], [cosine, builder.constant(1.0)]);
    let (mut turns, mut sign) = (builder.constant(0.0), builder.constant(1.0));
    for step in 1..multiple {
        // Chebyshev's recurrence, and its derivative.
        let next = [cosine * now[0] * 2.0 - before[0], (now[0] + cosine * now[1]) * 2.0 - before[1]];
        (before, now) = (now, next);
        let has_turned = builder.constant((PI * step as f32 / multiple as f32).cos()).greater(cosine);
        (turns, sign) = (turns + has_turned, has_turned.select(-sign, sign));
    }
    [sign * now[0] - turns * 2.0, sign * now[1]]
}

/// Each item's score for its label is |x| (ψ + λ cos) / (1 + λ), where λ falls from pass to pass.
impl Layer for MarginInnerProductParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, labels) = features_and_labels(io, self.axis())?;
        labels.check();
        let passes = io.carried("passes", &[1]) + 1.0;
        io.carry("passes", passes);
        let decay = ((passes + self.iteration() as f32) * self.gamma() + 1.0).pow(-self.power());
        let lambda = io.save("lambda", (decay * self.base()).max(self.lambda_min()));

        let scores = x.matmul(false, UnitWeights::of(io.param(0), 1).values, true, None).reshape(&labels.shape);
        let norms = (x.square().sum_along(&[1]) + EPSILON).sqrt().reshape(&[labels.shape[0], 1, 1]);
        let cosines = io.save("cosines", labels.pick(scores) / io.save("norms", norms));
        let [psi, _] = widened(cosines, self.r#type() as i32 + 1);
        let scores = scores + labels.one_hot() * (norms * (psi - cosines) / (lambda + 1.0));
        let mut shape = io.bottom(0).shape();
        shape.truncate(shape::axis_index(&shape, self.axis())?);
        shape.push(labels.shape[1]);
        Ok([scores.reshape(&shape), lambda][..io.top_count()].to_vec())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "labels")?;
        let (x, labels) = features_and_labels(io, self.axis())?;
        let ([items, classes, _], weights) = (labels.shape, UnitWeights::of(io.param(0), 1));
        let (dy, cosines) = (io.top_diff(0).reshape(&labels.shape), io.saved("cosines"));
        let [psi, slope] = widened(cosines, self.r#type() as i32 + 1);
        let of_margin = labels.pick(dy) / (io.saved("lambda") + 1.0);
        let of_scores = (dy + labels.one_hot() * (of_margin * (slope - 1.0))).reshape(&[items, classes]);
        io.set_bottom_diff(0, || {
            let of_norms = of_margin * (psi - cosines * slope) / io.saved("norms");
            of_scores.matmul(false, weights.values, false, None) + x * of_norms.reshape(&[items, 1])
        });
        io.add_param_diff(0, || weights.gradient(of_scores.matmul(true, x, false, None)));
        Ok(())
    }
}

/// In training, it adds a bias to each item's score for its label, if that is above minus the bias.
struct LabelSpecificAdd {
    bias: f32,
}

pub(super) fn create_add(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=1)?;
    setup.set_forced_backward(1, false);
    setup.backward_ignores_bottoms();
    let bias = setup.definition.label_specific_add_param.unwrap_or_default().bias();
    Logic::lowered(LabelSpecificAdd { bias: if setup.phase() == Phase::Train { bias } else { 0.0 } })
}

impl Layer for LabelSpecificAdd {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let labels = Labels::for_each_item(io)?;
        if self.bias != 0.0 {
            labels.check();
        }
        let x = io.bottom(0).reshape(&labels.shape);
        Ok(vec![(x + labels.one_hot() * x.greater(-self.bias) * self.bias).reshape(&io.bottom(0).shape())])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "labels")?;
        io.set_bottom_diff(0, || io.top_diff(0));
        Ok(())
    }
}
