//! SSD's samplers, which draw a part of an image that shows enough of an object.

use ferrocaffe_engine::boxes::{Corners, area, intersection, overlap};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Result, ensure};
use ferrocaffe_proto::schema::{BatchSampler, SampleConstraint, Sampler};

use super::{Object, between};

/// Far more than any definition has. It keeps a wild one from stalling each image.
const MAX_TRIALS: u32 = 100_000;

pub fn check(samplers: &[BatchSampler]) -> Result<()> {
    for batch_sampler in samplers {
        let sampler = batch_sampler.sampler.unwrap_or_default();
        for (name, least, most, limit) in [
            ("scale", sampler.min_scale(), sampler.max_scale(), 1.0),
            ("aspect_ratio", sampler.min_aspect_ratio(), sampler.max_aspect_ratio(), f32::MAX),
        ] {
            let is_valid = 0.0 < least && least <= most && most <= limit;
            ensure!(is_valid, Definition, "a sampler has min_{name} {least} and max_{name} {most}");
        }
        ensure!(batch_sampler.max_trials() <= MAX_TRIALS, Definition, "max_trials is beyond the limit of {MAX_TRIALS}");
    }
    Ok(())
}

/// One of all the parts that the samplers find, if they find any.
pub fn draw(samplers: &[BatchSampler], objects: &[Object], rng: &mut Rng) -> Option<Corners> {
    let (mut chosen, mut count) = (None, 0);
    for batch_sampler in samplers.iter().filter(|sampler| sampler.use_original_image()) {
        let (sampler, constraint) =
            (batch_sampler.sampler.unwrap_or_default(), batch_sampler.sample_constraint.unwrap_or_default());
        let mut wanted = batch_sampler.max_sample.unwrap_or(u32::MAX);
        for _ in 0..batch_sampler.max_trials() {
            if wanted == 0 {
                break;
            }
            let part = trial(&sampler, rng);
            if constraint == SampleConstraint::default()
                || objects.iter().any(|object| suits(&constraint, &part, object))
            {
                (wanted, count) = (wanted - 1, count + 1);
                chosen = if rng.below(count) == 0 { Some(part) } else { chosen };
            }
        }
    }
    chosen
}

fn trial(sampler: &Sampler, rng: &mut Rng) -> Corners {
    let scale = between(rng, sampler.min_scale(), sampler.max_scale());
    let ratio = between(rng, sampler.min_aspect_ratio(), sampler.max_aspect_ratio());
    let stretch = ratio.sqrt().max(scale).min(scale.recip());
    let [width, height] = [scale * stretch, scale / stretch].map(|side| side.min(1.0));
    let [left, top] = [width, height].map(|side| between(rng, 0.0, 1.0 - side));
    [left, top, left + width, top + height]
}

/// The share of the first box that the second covers.
pub fn coverage(covered: &Corners, by: &Corners) -> f32 {
    let shared = area(&intersection(covered, by), 0.0);
    if shared > 0.0 { shared / area(covered, 0.0) } else { 0.0 }
}

fn suits(constraint: &SampleConstraint, part: &Corners, Object { corners, .. }: &Object) -> bool {
    let is_within = |value: f32, least: Option<f32>, most: Option<f32>| {
        least.is_none_or(|least| value >= least) && most.is_none_or(|most| value <= most)
    };
    is_within(overlap(part, corners, 0.0), constraint.min_jaccard_overlap, constraint.max_jaccard_overlap)
        && is_within(coverage(part, corners), constraint.min_sample_coverage, constraint.max_sample_coverage)
        && is_within(coverage(corners, part), constraint.min_object_coverage, constraint.max_object_coverage)
}
