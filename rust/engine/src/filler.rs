//! The initial values of parameters.

use ferrocaffe_proto::schema::FillerParameter;
use ferrocaffe_proto::schema::filler_parameter::VarianceNorm;

use crate::random::Rng;
use crate::shape::{self, describe};
use crate::{Blob, Result, context, ensure, error};

/// A filler that sets every element to one value.
pub fn constant(value: f32) -> FillerParameter {
    FillerParameter { value: Some(value), ..FillerParameter::default() }
}

/// Sets a blob's data, drawing from the calling thread's random state.
pub fn fill(blob: &Blob, filler: &FillerParameter) -> Result<()> {
    let (kind, shape, data) = (filler.r#type(), blob.shape(), blob.data());
    let sparse = filler.sparse();
    ensure!(
        sparse == -1 || (sparse >= 0 && kind == "gaussian"),
        Definition,
        "the {kind} filler cannot have sparse: {sparse}"
    );
    if kind == "constant" {
        return data.fill(filler.value());
    }
    let mut rng = context::fork_rng();
    let rows = shape.first().copied().unwrap_or(1).max(1);
    let mut draw = |next: &dyn Fn(&mut Rng) -> f32| data.overwrite(|values| values.fill_with(|| next(&mut rng)));
    match kind {
        "uniform" => {
            let (min, max) = (filler.min(), filler.max());
            ensure!(min <= max, Definition, "the uniform filler's min {min} exceeds its max {max}");
            draw(&|rng| min + (max - min) * rng.uniform())
        }
        "gaussian" => {
            let (mean, std) = (filler.mean(), filler.std());
            ensure!(std >= 0.0, Definition, "the gaussian filler's std {std} is negative");
            let density = sparse as f32 / rows as f32;
            draw(&|rng| if sparse < 0 || rng.uniform() < density { mean + std * rng.normal() } else { 0.0 })
        }
        "xavier" => {
            let bound = (3.0 / fan(&shape, filler.variance_norm())).sqrt();
            draw(&|rng| bound * (2.0 * rng.uniform() - 1.0))
        }
        "msra" => {
            let std = (2.0 / fan(&shape, filler.variance_norm())).sqrt();
            draw(&|rng| std * rng.normal())
        }
        "positive_unitball" => {
            draw(&|rng| 1.0 - rng.uniform())?;
            data.write(|values| values.chunks_mut((data.len() / rows).max(1)).for_each(scale_to_unit_sum))
        }
        "bilinear" => {
            let square = matches!(shape[..], [_, _, height, width] if height == width);
            ensure!(square, Definition, "the bilinear filler needs square filters, not shape {}", describe(&shape));
            data.overwrite(|values| fill_bilinear(values, shape[3]))
        }
        _ => Err(error!(
            Definition,
            "unknown filler type '{kind}'; there are constant, uniform, gaussian, xavier, msra, positive_unitball \
             and bilinear"
        )),
    }
}

fn fan(shape: &[usize], norm: VarianceNorm) -> f32 {
    let without = |axis: usize| (shape::count(shape) / shape.get(axis).copied().unwrap_or(1).max(1)) as f32;
    match norm {
        VarianceNorm::FanIn => without(0),
        VarianceNorm::FanOut => without(1),
        VarianceNorm::Average => (without(0) + without(1)) / 2.0,
    }
}

fn scale_to_unit_sum(row: &mut [f32]) {
    let sum = row.iter().map(|&value| f64::from(value)).sum::<f64>() as f32;
    row.iter_mut().for_each(|value| *value /= sum);
}

/// Tents that make a deconvolution interpolate linearly.
fn fill_bilinear(values: &mut [f32], width: usize) {
    let factor = width.div_ceil(2) as f32;
    let tent = |position: usize| 1.0 - (position as f32 - (width as f32 - 1.0) / 2.0).abs() / factor;
    for (index, value) in values.iter_mut().enumerate() {
        *value = tent(index % width) * tent(index / width % width);
    }
}
