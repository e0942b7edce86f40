//! MultiStageMeanfield, from CRF-as-RNN: mean-field inference in a dense CRF over the pixels.
//!
//! The bottoms are the unary scores, the scores to start from, and the image. Each iteration filters the probabilities
//! by position, and by position and colour, mixes the classes, and subtracts that from the unary scores.

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::MultiStageMeanfieldParameter;

use super::lattice::{Lattice, add_scaled};
use crate::layers::{HostIo, HostLayer, Logic, Setup, axes};
use crate::memory::try_zeros;
use crate::shape::describe;
use crate::{Blob, Result, ensure};

const MAX_ITERATIONS: u32 = 1000;
const MAX_CLASSES: usize = 1024;
/// The parameters before it weigh the two filters. All are matrices from classes to classes.
const COMPATIBILITY: usize = 2;

struct MeanField {
    param: MultiStageMeanfieldParameter,
    classes: usize,
    /// The bottoms of the latest pass, since an in-place layer may overwrite them before the backward one.
    seen: [Vec<f32>; 3],
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(3..=3, 1..=1)?;
    super::refuse_in_place(setup)?;
    setup.set_forced_backward(2, false);
    let param = setup.definition.multi_stage_meanfield_param.clone().unwrap_or_default();
    let count = param.num_iterations();
    let is_few = (1..=MAX_ITERATIONS).contains(&count);
    ensure!(is_few, Definition, "num_iterations is {count}, but must be 1 to {MAX_ITERATIONS}");
    let are_positive = [param.theta_alpha(), param.theta_beta(), param.theta_gamma()].iter().all(|theta| *theta > 0.0);
    ensure!(are_positive, Definition, "theta_alpha, theta_beta and theta_gamma must be positive");
    let [_, classes, _, _] = axes::as_images(&setup.bottoms[0])?;
    ensure!(
        (1..=MAX_CLASSES).contains(&classes),
        Shape,
        "it has {classes} classes; the limits are 1 and {MAX_CLASSES}"
    );
    for (name, single, list) in [
        ("spatial", param.spatial_filter_weight, &param.spatial_filter_weights_str),
        ("bilateral", param.bilateral_filter_weight, &param.bilateral_filter_weights_str),
        ("", Some(-1.0), &None),
    ] {
        let diagonal: Vec<f32> = match list {
            Some(list) => list.split_whitespace().map_while(|word| word.parse().ok()).collect(),
            None => vec![single.unwrap_or(0.0); classes],
        };
        ensure!(diagonal.len() == classes, Definition, "{name}_filter_weights_str must list {classes} numbers");
        let mut matrix = try_zeros(classes * classes)?;
        matrix.iter_mut().step_by(classes + 1).zip(diagonal).for_each(|(entry, weight)| *entry = weight);
        setup.add_param_from(vec![1, 1, classes, classes], matrix, single.is_none() && list.is_none());
    }
    Logic::host(MeanField { param, classes, seen: Default::default() })
}

/// One image's inference. Scores have a row for each pixel.
struct Field<'a> {
    classes: usize,
    lattices: [&'a Lattice; 2],
    matrices: &'a [Vec<f32>],
}

/// What one iteration computes on its way.
struct Messages {
    probabilities: Vec<f32>,
    filtered: [Vec<f32>; 2],
    mixed: Vec<f32>,
}

impl Field<'_> {
    /// Adds `factor` times the product of a matrix with each row.
    fn add_product(&self, sums: &mut [f32], matrix: &[f32], rows: &[f32], factor: f32) -> Result<()> {
        self.add_transposed_product(sums, &transposed(matrix, self.classes)?, rows, factor);
        Ok(())
    }

    fn add_transposed_product(&self, sums: &mut [f32], matrix: &[f32], rows: &[f32], factor: f32) {
        for (sum, row) in sums.chunks_exact_mut(self.classes).zip(rows.chunks_exact(self.classes)) {
            matrix.chunks_exact(self.classes).zip(row).for_each(|(line, value)| add_scaled(sum, line, factor * value));
        }
    }

    /// Adds `factor` times the outer products of the rows to a matrix.
    fn add_outer_products(&self, matrix: &mut [f32], left: &[f32], right: &[f32], factor: f32) {
        for (left, right) in left.chunks_exact(self.classes).zip(right.chunks_exact(self.classes)) {
            let lines = matrix.chunks_exact_mut(self.classes);
            lines.zip(left).for_each(|(line, value)| add_scaled(line, right, factor * value));
        }
    }

    fn messages(&self, mut scores: Vec<f32>) -> Result<Messages> {
        for row in scores.chunks_exact_mut(self.classes) {
            let greatest = row.iter().copied().fold(f32::MIN, f32::max);
            row.iter_mut().for_each(|score| *score = (*score - greatest).exp());
            let sum: f32 = row.iter().sum();
            row.iter_mut().for_each(|score| *score /= sum);
        }
        let [spatial, bilateral] = self.lattices.map(|lattice| lattice.filter(&scores, self.classes));
        let (filtered, mut mixed) = ([spatial?, bilateral?], try_zeros(scores.len())?);
        for (filtered, weights) in filtered.iter().zip(self.matrices) {
            self.add_product(&mut mixed, weights, filtered, 1.0)?;
        }
        Ok(Messages { probabilities: scores, filtered, mixed })
    }

    fn iterate(&self, unary: &[f32], scores: Vec<f32>) -> Result<Vec<f32>> {
        let mut next = headroom::try_copy(unary)?;
        self.add_product(&mut next, &self.matrices[COMPATIBILITY], &self.messages(scores)?.mixed, -1.0)?;
        Ok(next)
    }

    /// The gradient of the scores that an iteration started from. It adds to those of the matrices.
    fn backward(&self, scores: Vec<f32>, diff: &[f32], matrix_diffs: &mut [Vec<f32>]) -> Result<Vec<f32>> {
        let Messages { probabilities, filtered, mixed } = self.messages(scores)?;
        let (mut mixed_diff, mut result) = (try_zeros(diff.len())?, try_zeros(diff.len())?);
        self.add_outer_products(&mut matrix_diffs[COMPATIBILITY], diff, &mixed, -1.0);
        self.add_transposed_product(&mut mixed_diff, &self.matrices[COMPATIBILITY], diff, -1.0);
        for (index, lattice) in self.lattices.iter().enumerate() {
            let mut filtered_diff = try_zeros(diff.len())?;
            self.add_outer_products(&mut matrix_diffs[index], &mixed_diff, &filtered[index], 1.0);
            self.add_transposed_product(&mut filtered_diff, &self.matrices[index], &mixed_diff, 1.0);
            add_scaled(&mut result, &lattice.filter_transposed(filtered_diff, self.classes)?, 1.0);
        }
        for (diffs, row) in result.chunks_exact_mut(self.classes).zip(probabilities.chunks_exact(self.classes)) {
            let mean: f32 = diffs.iter().zip(row).map(|(diff, probability)| diff * probability).sum();
            diffs.iter_mut().zip(row).for_each(|(diff, probability)| *diff = (*diff - mean) * probability);
        }
        Ok(result)
    }
}

/// The transpose of a matrix with so many rows.
fn transposed(values: &[f32], rows: usize) -> Result<Vec<f32>> {
    let (mut result, columns) = (headroom::try_with_capacity(values.len())?, values.len() / rows);
    (0..columns).for_each(|column| result.extend(values[column..].iter().step_by(columns)));
    Ok(result)
}

impl MeanField {
    /// Calls `work` with each image's field, its unary and first scores, and its range within a blob of scores.
    fn for_each_image(
        &self,
        io: &HostIo,
        mut work: impl FnMut(&Field<'_>, [Vec<f32>; 2], std::ops::Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let [images, classes, height, width] = axes::as_images(&io.tops[0].shape())?;
        let (pixels, [unary, first, colours], param) = (height * width, &self.seen, &self.param);
        let is_current = unary.len() == images * classes * pixels && colours.len() == images * 3 * pixels;
        ensure!(is_current, State, "its blobs were reshaped after the forward pass; run forward again before backward");
        if unary.is_empty() {
            return Ok(());
        }
        let matrices = io.params.iter().map(|blob| blob.data().to_vec()).collect::<Result<Vec<_>>>()?;
        let position = |pixel: usize, theta: f32| [pixel % width, pixel / width].map(|place| place as f32 / theta);
        let spatial = Lattice::new(pixels, |pixel| position(pixel, param.theta_gamma()))?;
        for (image, colours) in colours.chunks_exact(3 * pixels).enumerate() {
            let bilateral = Lattice::new(pixels, |pixel| {
                let [x, y] = position(pixel, param.theta_alpha());
                let colour = |channel: usize| colours[channel * pixels + pixel] / param.theta_beta();
                [x, y, colour(0), colour(1), colour(2)]
            })?;
            let range = image * classes * pixels..(image + 1) * classes * pixels;
            let scores = [transposed(&unary[range.clone()], classes)?, transposed(&first[range.clone()], classes)?];
            work(&Field { classes, lattices: [&spatial, &bilateral], matrices: &matrices }, scores, range)?;
        }
        Ok(())
    }

    /// Writes rows of scores into a blob's planes.
    fn store(&self, rows: &[f32], planes: &mut [f32]) -> Result<()> {
        transposed(rows, rows.len() / self.classes).map(|values| planes.copy_from_slice(&values))
    }
}

impl HostLayer for MeanField {
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        let [images, _, height, width] = axes::as_images(&io.bottoms[0].shape())?;
        for (index, channels) in [self.classes, self.classes, 3].into_iter().enumerate() {
            let (given, needed) = (io.bottoms[index].shape(), [images, channels, height, width]);
            ensure!(given == needed, Shape, "bottom {index} has shape {}, not {}", describe(&given), describe(&needed));
        }
        io.tops[0].reshape(&io.bottoms[0].shape())
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        for (seen, bottom) in self.seen.iter_mut().zip(&io.bottoms) {
            *seen = bottom.data().to_vec()?;
        }
        let mut top = try_zeros(io.tops[0].count())?;
        self.for_each_image(io, |field, [unary, first], range| {
            let last = (0..self.param.num_iterations()).try_fold(first, |scores, _| field.iterate(&unary, scores))?;
            self.store(&last, &mut top[range])
        })?;
        io.tops[0].data().set(&top)
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        let top_diff = io.tops[0].diff().to_vec()?;
        let mut diffs = [try_zeros(top_diff.len())?, try_zeros(top_diff.len())?];
        let mut matrix_diffs = io.params.iter().map(|blob| blob.diff().to_vec()).collect::<Result<Vec<_>>>()?;
        self.for_each_image(io, |field, [unary, first], range| {
            let mut starts = vec![first];
            for latest in 1..self.param.num_iterations() as usize {
                starts.push(field.iterate(&unary, headroom::try_copy(&starts[latest - 1])?)?);
            }
            let mut diff = transposed(&top_diff[range.clone()], self.classes)?;
            let mut unary_diff = try_zeros(diff.len())?;
            for scores in starts.into_iter().rev() {
                add_scaled(&mut unary_diff, &diff, 1.0);
                diff = field.backward(scores, &diff, &mut matrix_diffs)?;
            }
            self.store(&unary_diff, &mut diffs[0][range.clone()])?;
            self.store(&diff, &mut diffs[1][range])
        })?;
        let set = |blobs: &[Blob], needed: &[bool], diffs: &[Vec<f32>]| {
            let mut wanted = blobs.iter().zip(diffs).zip(needed).filter(|(_, needed)| **needed);
            wanted.try_for_each(|((blob, diff), _)| blob.diff().set(diff))
        };
        // The image gets none, as in the fork.
        super::pass_no_gradient(io)?;
        set(&io.bottoms, &io.bottom_needs_diff, &diffs)?;
        set(&io.params, &io.param_needs_diff, &matrix_diffs)
    }
}
