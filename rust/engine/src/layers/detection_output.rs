//! DetectionOutput, from SSD: turns offsets, scores and prior boxes into rows of
//! (image, label, score, left, top, right, bottom). How many there are depends on the values.

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::DetectionOutputParameter;
use ferrocaffe_proto::schema::prior_box_parameter::CodeType;

use super::boxes::{Corners, Suppression};
use super::{HostIo, HostLayer, Logic, Setup, axes};
use crate::shape::{self, describe};
use crate::{Result, ensure};

const ROW: usize = 7;

struct DetectionOutput {
    param: DetectionOutputParameter,
    suppression: Suppression,
    /// How many boxes of a class enter the suppression, and how many of an image remain.
    per_class: usize,
    per_image: usize,
}

/// A score above the threshold.
#[derive(Clone, Copy)]
struct Candidate {
    label: usize,
    score: f32,
    prior: usize,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(3..=4, 1..=1)?;
    ensure!(setup.definition.top[0] != setup.definition.bottom[0], Definition, "it cannot work in place");
    let param = setup.definition.detection_output_param.clone().unwrap_or_default();
    let nms = param.nms_param.unwrap_or_default();
    let (threshold, eta) = (nms.nms_threshold(), nms.eta());
    ensure!(param.num_classes() > 0, Definition, "num_classes must be at least 1");
    ensure!(threshold >= 0.0, Definition, "nms_threshold is {threshold}, but must not be negative");
    ensure!(eta > 0.0 && eta <= 1.0, Definition, "eta is {eta}, but must be above 0 and at most 1");
    let knows_bounds = !param.clip() || param.normalized_bbox() || setup.bottoms.len() == 4;
    ensure!(knows_bounds, Definition, "to clip boxes in pixels, it needs the image as a fourth bottom");
    if param.save_output_param.is_some() || param.visualize() {
        log::warn!(
            "layer '{}' neither saves nor shows its detections; read them from its top",
            setup.definition.name()
        );
    }
    (0..setup.bottoms.len()).for_each(|bottom| setup.set_forced_backward(bottom, false));
    let limit = |count: i32| usize::try_from(count).unwrap_or(usize::MAX);
    Logic::host(DetectionOutput {
        suppression: Suppression { threshold, eta, border: if param.normalized_bbox() { 0.0 } else { 1.0 } },
        per_class: nms.top_k.filter(|&count| count > 0).map_or(usize::MAX, limit),
        per_image: limit(param.keep_top_k()),
        param,
    })
}

impl DetectionOutput {
    fn classes(&self) -> usize {
        self.param.num_classes() as usize
    }

    /// The number of sets of offsets for each prior box.
    fn locations(&self) -> usize {
        if self.param.share_location() { 1 } else { self.classes() }
    }

    /// The numbers of images and of prior boxes.
    fn counts(&self, io: &HostIo) -> Result<[usize; 2]> {
        let [offsets, scores, priors] = [0, 1, 2].map(|bottom| io.bottoms[bottom].shape());
        // The second row, of variances, need not be there if it is not used.
        let rows = if self.param.variance_encoded_in_target() { 1..=2 } else { 2..=2 };
        let corners = priors.get(2..).map_or(1, shape::count);
        let fits = corners.is_multiple_of(4) && priors[0] > 0 && rows.contains(&priors[1]);
        ensure!(fits, Shape, "its prior boxes have shape {}, not 1x2x(4 for each box)", describe(&priors));
        let (images, boxes) = (axes::as_rows(&offsets)?[0], corners / 4);
        for (noun, shape, each) in [("offsets", offsets, 4 * self.locations()), ("scores", scores, self.classes())] {
            ensure!(
                axes::as_rows(&shape)? == [images, boxes * each],
                Shape,
                "its {noun} have shape {}, but {images} images and {boxes} prior boxes need {images}x{}",
                describe(&shape),
                boxes * each
            );
        }
        Ok([images, boxes])
    }

    /// The right and the bottom edge, if boxes are clipped.
    fn bounds(&self, io: &HostIo) -> Result<Option<[f32; 2]>> {
        if !self.param.clip() || self.param.normalized_bbox() {
            return Ok(self.param.clip().then_some([1.0; 2]));
        }
        let [_, _, height, width] = axes::as_images(&io.bottoms[3].shape())?;
        Ok(Some([width as f32 - 1.0, height as f32 - 1.0]))
    }

    /// The best scores of one image, by label and then best first. Most fall at the threshold, so it comes first.
    fn candidates(&self, scores: &[f32]) -> Vec<Candidate> {
        let (threshold, classes) = (self.param.confidence_threshold(), self.classes());
        let background = usize::try_from(self.param.background_label_id()).ok();
        let mut candidates = Vec::new();
        for label in (0..classes.min(scores.len())).filter(|&label| Some(label) != background) {
            let (start, of_class) = (candidates.len(), scores[label..].iter().step_by(classes).enumerate());
            let passing = of_class.filter(|(_, score)| **score > threshold);
            candidates.extend(passing.map(|(prior, &score)| Candidate { label, score, prior }));
            let order = |a: &Candidate, b: &Candidate| b.score.total_cmp(&a.score).then(a.prior.cmp(&b.prior));
            if candidates.len() - start > self.per_class {
                candidates[start..].select_nth_unstable_by(self.per_class, order);
                candidates.truncate(start + self.per_class);
            }
            candidates[start..].sort_unstable_by(order);
        }
        candidates
    }

    fn decode(&self, offsets: &[f32], prior: &[f32], variances: &[f32]) -> Corners {
        let variance = |at: usize| if self.param.variance_encoded_in_target() { 1.0 } else { variances[at] };
        let shifts: Corners = std::array::from_fn(|at| offsets[at] * variance(at));
        let size = |at: usize| prior[at % 2 + 2] - prior[at % 2] + self.suppression.border;
        std::array::from_fn(|at| match self.param.code_type() {
            CodeType::Corner => prior[at] + shifts[at],
            CodeType::CornerSize => prior[at] + shifts[at] * size(at),
            CodeType::CenterSize => {
                let centre = prior[at % 2] + size(at) * (0.5 + shifts[at % 2]);
                centre + shifts[at % 2 + 2].exp() * size(at) * if at < 2 { -0.5 } else { 0.5 }
            }
        })
    }

    /// What stays of one image's candidates, best first.
    fn select(&self, candidates: &[Candidate], decode: impl Fn(&Candidate) -> Corners) -> Vec<(Candidate, Corners)> {
        let mut found = Vec::new();
        for class in candidates.chunk_by(|a, b| a.label == b.label) {
            let boxes = class.iter().map(|candidate| (*candidate, decode(candidate)));
            found.extend(self.suppression.apply(boxes).take(self.per_image));
        }
        found.sort_by(|(a, _), (b, _)| b.score.total_cmp(&a.score));
        found.truncate(self.per_image);
        found
    }
}

impl HostLayer for DetectionOutput {
    /// The scores are not known yet, so the top gets one row.
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        self.counts(io)?;
        io.tops[0].reshape(&[1, 1, 1, ROW])
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let ([images, boxes], bounds) = (self.counts(io)?, self.bounds(io)?);
        let (scores_each, offsets_each) = (boxes * self.classes(), 4 * self.locations());
        // Each may be kept as a candidate, a box and a row, in vectors that grow by doubling.
        let most = images * (self.classes() * boxes.min(self.per_class) + boxes);
        let _room =
            headroom::claim(2 * most * (2 * size_of::<Candidate>() + size_of::<(Corners, [f32; ROW])>()), images)?;
        let candidates: Vec<Vec<Candidate>> = io.bottoms[1].data().read(|scores| {
            scores.chunks_exact(scores_each.max(1)).take(images).map(|scores| self.candidates(scores)).collect()
        })?;
        let mut rows = Vec::new();
        // A copy, since the bottoms might share their memory, and so their lock.
        let priors = io.bottoms[2].data().to_vec()?;
        io.bottoms[0].data().read(|offsets| {
            for (image, (candidates, offsets)) in
                candidates.iter().zip(offsets.chunks((boxes * offsets_each).max(1))).enumerate()
            {
                let decode = |&Candidate { label, prior, .. }: &Candidate| {
                    let offsets = &offsets[prior * offsets_each + 4 * (label % self.locations())..];
                    let variances = priors.get(4 * (boxes + prior)..).unwrap_or_default();
                    let corners = self.decode(offsets, &priors[4 * prior..], variances);
                    bounds.map_or(corners, |edges| std::array::from_fn(|at| corners[at].min(edges[at % 2]).max(0.0)))
                };
                for (Candidate { label, score, .. }, corners) in self.select(candidates, decode) {
                    rows.extend([image as f32, label as f32, score].into_iter().chain(corners));
                }
            }
        })?;
        io.tops[0].reshape(&[1, 1, rows.len() / ROW, ROW])?;
        io.tops[0].data().set(&rows)
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        let mut needed = io.bottoms.iter().zip(&io.bottom_needs_diff).filter(|(_, needed)| **needed);
        needed.try_for_each(|(bottom, _)| bottom.diff().fill(0.0))
    }
}
