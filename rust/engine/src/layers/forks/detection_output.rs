//! DetectionOutput, from SSD: turns offsets, scores and prior boxes into rows of
//! (image, label, score, left, top, right, bottom). How many there are depends on the values.
//!
//! RefineDet adds two bottoms, with which a first stage rejects and moves prior boxes. TextBoxes++ adds the four
//! corners of a quadrilateral to the offsets and to the rows.
//!
//! On the host it decodes only the boxes whose scores pass. A device decodes and suppresses all, and sends the rows.

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::prior_box_parameter::CodeType;
use ferrocaffe_proto::schema::{DetectionOutputParameter, LayerParameter};

use super::box_coding::{self, Coding, of_priors, to_planes};
use crate::boxes::{Corners, Suppression};
use crate::ir::{Selection, Var};
use crate::layers::{HostIo, HostLayer, LayerIo, Logic, Offload, Setup, axes};
use crate::plan::Target;
use crate::{Blob, Result, Shape, ensure};

const ROW: usize = 7;
/// The coordinates of a quadrilateral, and which of its prior box's each starts from.
pub const POLYGON: [usize; 8] = [0, 1, 2, 1, 2, 3, 0, 3];

/// RefineDet's bottoms.
const OBJECTNESS: usize = 3;
const FIRST_OFFSETS: usize = 4;

/// Whether the fourth bottom is RefineDet's, and not OpenCV's image.
pub fn has_objectness(layer: &LayerParameter) -> bool {
    let is_stated = layer.detection_output_param.as_ref().is_some_and(|param| param.objectness_score.is_some());
    layer.bottom.len() > FIRST_OFFSETS || (layer.bottom.len() > OBJECTNESS && is_stated)
}

#[derive(Clone)]
struct DetectionOutput {
    param: DetectionOutputParameter,
    suppression: Suppression,
    /// How many boxes of a class enter the suppression, and how many of an image remain.
    per_class: usize,
    per_image: usize,
    has_objectness: bool,
}

/// A score above the threshold.
#[derive(Clone, Copy)]
struct Candidate {
    label: usize,
    score: f32,
    prior: usize,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(3..=5, 1..=1)?;
    super::refuse_in_place(setup)?;
    let param = setup.definition.detection_output_param.clone().unwrap_or_default();
    let nms = param.nms_param.unwrap_or_default();
    let (threshold, eta) = (nms.nms_threshold(), nms.eta());
    ensure!(param.num_classes() > 0, Definition, "num_classes must be at least 1");
    ensure!(threshold >= 0.0, Definition, "nms_threshold is {threshold}, but must not be negative");
    ensure!(eta > 0.0 && eta <= 1.0, Definition, "eta is {eta}, but must be above 0 and at most 1");
    let has_objectness = has_objectness(setup.definition);
    ensure!(param.use_polygon != Some(false), Definition, "the rotated boxes of use_polygon: false are not supported");
    let has_centres = param.code_type() == CodeType::CenterSize && !param.variance_encoded_in_target();
    ensure!(has_centres || !param.use_polygon(), Definition, "use_polygon needs CENTER_SIZE and the priors' variances");
    let knows_bounds = !param.clip() || param.normalized_bbox() || (setup.bottoms.len() == 4 && !has_objectness);
    ensure!(knows_bounds, Definition, "to clip boxes in pixels, it needs the image as a fourth bottom");
    if param.save_output_param.is_some() || param.visualize() {
        log::warn!(
            "layer '{}' neither saves nor shows its detections; read them from its top",
            setup.definition.name()
        );
    }
    (0..setup.bottoms.len()).for_each(|bottom| setup.set_forced_backward(bottom, false));
    let limit = |count: i32| usize::try_from(count).unwrap_or(usize::MAX);
    let layer = DetectionOutput {
        suppression: Suppression { threshold, eta, border: if param.normalized_bbox() { 0.0 } else { 1.0 } },
        per_class: nms.top_k.filter(|&count| count > 0).map_or(usize::MAX, limit),
        per_image: limit(param.keep_top_k()),
        has_objectness,
        param,
    };
    let has_fixed_threshold = eta == 1.0 || threshold <= 0.5;
    if has_fixed_threshold && layer.extras() == 0 && (1..=Selection::MAX_ROWS).contains(&layer.per_image) {
        setup.offload = Some(Box::new(layer.clone()));
    }
    Logic::host(layer)
}

fn shapes_of(blobs: &[Blob]) -> Vec<Shape> {
    blobs.iter().map(Blob::shape).collect()
}

impl DetectionOutput {
    fn classes(&self) -> usize {
        self.param.num_classes() as usize
    }

    /// The number of sets of offsets for each prior box.
    fn locations(&self) -> usize {
        if self.param.share_location() { 1 } else { self.classes() }
    }

    /// The coordinates in a set of offsets, and in a row, beyond those of a box.
    fn extras(&self) -> usize {
        if self.param.use_polygon() { POLYGON.len() } else { 0 }
    }

    /// The numbers of images and of prior boxes.
    fn counts(&self, bottoms: &[Shape]) -> Result<[usize; 2]> {
        let boxes = box_coding::count_priors(&bottoms[2], !self.param.variance_encoded_in_target())?;
        let images = axes::as_rows(&bottoms[0])?[0];
        let operands = [
            ("offsets", 0, (4 + self.extras()) * self.locations()),
            ("scores", 1, self.classes()),
            ("objectness scores", OBJECTNESS, 2),
            ("first offsets", FIRST_OFFSETS, 4),
        ];
        for &(noun, bottom, each) in &operands[..if self.has_objectness { bottoms.len() - 1 } else { 2 }] {
            box_coding::check_bottom(noun, &bottoms[bottom], [images, boxes], each)?;
        }
        Ok([images, boxes])
    }

    /// The right and the bottom edge, if boxes are clipped.
    fn bounds(&self, bottoms: &[Shape]) -> Result<Option<[f32; 2]>> {
        if !self.param.clip() || self.param.normalized_bbox() {
            return Ok(self.param.clip().then_some([1.0; 2]));
        }
        let [_, _, height, width] = axes::as_images(&bottoms[3])?;
        Ok(Some([width as f32 - 1.0, height as f32 - 1.0]))
    }

    /// The best scores of one image, by label and then best first. Most fall at the threshold, so it comes first.
    /// `objectness` has a pair of scores for each prior box, or none at all.
    fn candidates(&self, scores: &[f32], objectness: &[f32]) -> Vec<Candidate> {
        let (threshold, classes) = (self.param.confidence_threshold(), self.classes());
        let background = usize::try_from(self.param.background_label_id()).ok();
        let least = self.param.objectness_score();
        let is_rejected = |prior: usize| objectness.get(2 * prior + 1).is_some_and(|&score| score < least);
        let mut candidates = Vec::new();
        for label in (0..classes.min(scores.len())).filter(|&label| Some(label) != background) {
            let (start, of_class) = (candidates.len(), scores[label..].iter().step_by(classes).enumerate());
            let passing = of_class.filter(|&(prior, score)| *score > threshold && !is_rejected(prior));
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
        self.counts(&shapes_of(&io.bottoms))?;
        io.tops[0].reshape(&[1, 1, 1, ROW + self.extras()])
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let shapes = shapes_of(&io.bottoms);
        let ([images, boxes], bounds) = (self.counts(&shapes)?, self.bounds(&shapes)?);
        let (scores_each, set, row) = (boxes * self.classes(), 4 + self.extras(), ROW + self.extras());
        // Each may be kept as a candidate, a box and a row, in vectors that grow by doubling.
        let most = images * (self.classes() * boxes.min(self.per_class) + boxes);
        let each = 2 * size_of::<Candidate>() + size_of::<Corners>() + row * size_of::<f32>();
        let _room = headroom::claim(2 * most * each, images)?;
        // Copies, since the bottoms might share their memory, and so their lock.
        let priors = io.bottoms[2].data().to_vec()?;
        let of_first_stage = |bottom: usize| match io.bottoms.get(bottom).filter(|_| self.has_objectness) {
            Some(blob) => blob.data().to_vec(),
            None => Ok(Vec::new()),
        };
        let (objectness, first_offsets) = (of_first_stage(OBJECTNESS)?, of_first_stage(FIRST_OFFSETS)?);
        let candidates: Vec<Vec<Candidate>> = io.bottoms[1].data().read(|scores| {
            let of_image = |(image, scores): (usize, &[f32])| {
                self.candidates(scores, objectness.get(2 * boxes * image..).unwrap_or_default())
            };
            scores.chunks_exact(scores_each.max(1)).take(images).enumerate().map(of_image).collect()
        })?;
        let mut rows = Vec::new();
        io.bottoms[0].data().read(|offsets| {
            for (image, candidates) in candidates.iter().enumerate() {
                let operands = |&Candidate { label, prior, .. }: &Candidate| {
                    let (place, locations) = (image * boxes + prior, self.locations());
                    let variances = priors.get(4 * (boxes + prior)..).unwrap_or_default();
                    let corners = match first_offsets.get(4 * place..4 * place + 4) {
                        Some(offsets) => self.decode(offsets, &priors[4 * prior..], variances),
                        None => std::array::from_fn(|at| priors[4 * prior + at]),
                    };
                    (&offsets[set * (place * locations + label % locations)..][..set], corners, variances)
                };
                let decode = |candidate: &Candidate| {
                    let (offsets, prior, variances) = operands(candidate);
                    let corners = self.decode(offsets, &prior, variances);
                    bounds.map_or(corners, |edges| std::array::from_fn(|at| corners[at].min(edges[at % 2]).max(0.0)))
                };
                for (candidate @ Candidate { label, score, .. }, corners) in self.select(candidates, decode) {
                    rows.extend([image as f32, label as f32, score].into_iter().chain(corners));
                    let (offsets, prior, variances) = operands(&candidate);
                    rows.extend(offsets[4..].iter().zip(POLYGON).map(|(offset, at)| {
                        prior[at] + variances[at % 2] * offset * (prior[at % 2 + 2] - prior[at % 2])
                    }));
                }
            }
        })?;
        io.tops[0].reshape(&[1, 1, rows.len() / row, row])?;
        io.tops[0].data().set(&rows)
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        super::pass_no_gradient(io)
    }
}

impl Offload for DetectionOutput {
    fn suits(&self, target: &Target) -> bool {
        target.takes_box_suppression
    }

    fn lower<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<Var<'g>> {
        let (shapes, builder) = (Vec::from_iter(io.bottoms().iter().map(Var::shape)), io.builder());
        let ([images, boxes], sets) = (self.counts(&shapes)?, self.locations());
        let Suppression { threshold, border, .. } = self.suppression;
        let variances = (!self.param.variance_encoded_in_target()).then(|| of_priors(io.bottom(2), 1, boxes));
        let coding = Coding { kind: self.param.code_type(), variances, border };
        let mut priors = of_priors(io.bottom(2), 0, boxes);
        let mut scores = io.bottom(1).reshape(&[images, boxes, self.classes()]);
        if self.has_objectness {
            let objectness = io.bottom(OBJECTNESS).reshape(&[images, boxes, 2]).slice(2, 1, 1);
            let is_rejected = builder.constant(self.param.objectness_score()).greater(objectness);
            scores = is_rejected.select(f32::NEG_INFINITY, scores);
        }
        if io.bottom_count() > FIRST_OFFSETS {
            priors = coding.decode(to_planes(io.bottom(FIRST_OFFSETS), [images, boxes, 1]), priors);
        }
        let mut corners = coding.decode(to_planes(io.bottom(0), [images, boxes, sets]), priors);
        if let Some([right, bottom]) = self.bounds(&shapes)? {
            corners = builder.coordinate(&corners.shape(), 1).select(bottom, right).min(corners).max(0.0);
        }
        let selection = Selection {
            least_score: self.param.confidence_threshold(),
            background: usize::try_from(self.param.background_label_id()).ok(),
            entering: self.per_class.min(boxes),
            threshold,
            border,
        };
        Ok(corners.reshape(&[4, images, boxes, sets]).suppress_boxes(scores, self.per_image, selection))
    }

    fn unpack(&self, result: &Blob, io: &HostIo) -> Result<()> {
        let mut rows = headroom::try_with_capacity(result.count() / Selection::ROW * ROW)?;
        result.data().read(|values| {
            let all = values.chunks_exact(Selection::ROW).enumerate();
            for (index, row) in all.filter(|(_, row)| row[0] > 0.0) {
                rows.extend([(index / self.per_image) as f32, row[0] - 1.0].iter().chain(&row[1..]).copied());
            }
        })?;
        io.tops[0].reshape(&[1, 1, rows.len() / ROW, ROW])?;
        io.tops[0].data().set(&rows)
    }
}
