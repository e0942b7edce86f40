//! The initial values of parameters.

use ferrocaffe_proto::schema::FillerParameter;
use ferrocaffe_proto::schema::filler_parameter::VarianceNorm;

use crate::random::Rng;
use crate::shape::{self, describe};
use crate::{Blob, Result, Storage, context, ensure};

const TYPES: [&str; 7] = ["constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear"];

/// A filler that sets every element to one value.
pub fn constant(value: f32) -> FillerParameter {
    FillerParameter { value: Some(value), ..FillerParameter::default() }
}

/// Whether the filler gives the same values every time.
pub(crate) fn is_deterministic(filler: &FillerParameter) -> bool {
    matches!(filler.r#type(), "constant" | "bilinear")
}

/// Fails unless the filler makes sense for a blob of this shape.
pub fn check(filler: &FillerParameter, shape: &[usize]) -> Result<()> {
    let (kind, sparse) = (filler.r#type(), filler.sparse());
    ensure!(TYPES.contains(&kind), Definition, "unknown filler type '{kind}'; there are {}", TYPES.join(", "));
    let takes_sparse = sparse == -1 || (sparse >= 0 && kind == "gaussian");
    ensure!(takes_sparse, Definition, "the {kind} filler cannot have sparse: {sparse}");
    let (min, max, std) = (filler.min(), filler.max(), filler.std());
    ensure!(kind != "uniform" || min <= max, Definition, "the uniform filler's min {min} exceeds its max {max}");
    ensure!(kind != "gaussian" || std >= 0.0, Definition, "the gaussian filler's std {std} is negative");
    let suits = kind != "bilinear" || matches!(shape, [_, _, height, width] if height == width);
    ensure!(suits, Definition, "the bilinear filler needs square filters, not shape {}", describe(shape));
    Ok(())
}

/// Sets a blob's data, drawing from the calling thread's random state.
pub fn fill(blob: &Blob, filler: &FillerParameter) -> Result<()> {
    fill_when_read(blob, filler)?;
    blob.data().recover()
}

/// [`fill`] with the same result, but no time or pages are spent on numbers that trained weights then replace.
pub(crate) fn fill_when_read(blob: &Blob, filler: &FillerParameter) -> Result<()> {
    let (shape, data) = (blob.shape(), blob.data());
    check(filler, &shape)?;
    let rows = shape.first().copied().unwrap_or(1).max(1);
    match filler.r#type() {
        "uniform" => {
            let (min, max) = (filler.min(), filler.max());
            draw(&data, move |rng| min + (max - min) * rng.uniform())
        }
        "gaussian" => {
            let (mean, std, sparse) = (filler.mean(), filler.std(), filler.sparse());
            let density = sparse as f32 / rows as f32;
            draw(&data, move |rng| if sparse < 0 || rng.uniform() < density { mean + std * rng.normal() } else { 0.0 })
        }
        "xavier" => {
            let bound = (3.0 / fan(&shape, filler.variance_norm())).sqrt();
            draw(&data, move |rng| bound * (2.0 * rng.uniform() - 1.0))
        }
        "msra" => {
            let std = (2.0 / fan(&shape, filler.variance_norm())).sqrt();
            draw(&data, move |rng| std * rng.normal())
        }
        "positive_unitball" => {
            draw(&data, |rng| 1.0 - rng.uniform())?;
            data.write(|values| values.chunks_mut((data.len() / rows).max(1)).for_each(scale_to_unit_sum))
        }
        "bilinear" => data.overwrite(|values| fill_bilinear(values, shape[3])),
        _ => data.fill(filler.value()),
    }
}

fn draw(data: &Storage, next: impl Fn(&mut Rng) -> f32 + Send + Sync + 'static) -> Result<()> {
    let rng = context::fork_rng();
    data.promise(move |values| {
        let mut rng = rng.clone();
        values.fill_with(|| next(&mut rng));
    })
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
