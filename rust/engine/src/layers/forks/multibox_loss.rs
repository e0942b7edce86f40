//! MultiBoxLoss, from SSD: matches prior boxes with objects, mines hard negatives, and sums the losses of the offsets
//! and of the scores.
//!
//! The bottoms are offsets, scores, prior boxes, and the rows of AnnotatedData. RefineDet adds a first stage's scores,
//! which rule out negatives, and its offsets, which move the prior boxes. All of it is part of the plan.

use ferrocaffe_proto::schema::MultiBoxLossParameter;
use ferrocaffe_proto::schema::loss_parameter::NormalizationMode;
use ferrocaffe_proto::schema::multi_box_loss_parameter::{ConfLossType, LocLossType, MatchType, MiningType};

use super::box_coding::{self, Coding, of_priors, to_planes, to_rows};
use super::objects::{self, CLASS, CORNERS, DIFFICULT, IMAGE, ROW};
use crate::ir::{IndexRange, MAX_POSITIONS, Matching, Reduction, Var};
use crate::layers::labels::{normalization, unweighted};
use crate::layers::neuron::logistic;
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure};

const OBJECTNESS: usize = 4;
const FIRST_OFFSETS: usize = 5;
const GRADIENTS: [&str; 2] = ["offsets' gradient", "scores' gradient"];

struct MultiBoxLoss {
    param: MultiBoxLossParameter,
    classes: usize,
    mining: MiningType,
    normalization: NormalizationMode,
    /// Every object counts as one class.
    is_agnostic: bool,
    /// Of the offsets' loss and of the scores'.
    weights: [f32; 2],
}

/// A loss for each image and box, and its gradient.
struct Part<'g> {
    losses: Var<'g>,
    slopes: Var<'g>,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.expect(4..=6, 1..=1)?;
    (1..6).for_each(|bottom| setup.set_forced_backward(bottom, bottom == 1));
    setup.matches_boxes = true;
    let param = setup.definition.multibox_loss_param.unwrap_or_default();
    let (classes, background) = (param.num_classes() as usize, param.background_label_id() as usize);
    ensure!(classes > 0, Definition, "num_classes must be at least 1");
    let has_background = background < classes || param.conf_loss_type() == ConfLossType::Logistic;
    ensure!(has_background, Definition, "background_label_id is {background}, but there are {classes} classes");
    let mining = match (param.do_neg_mining, param.mining_type) {
        (Some(false), None) => MiningType::None,
        _ => param.mining_type(),
    };
    let mines = mining != MiningType::None;
    ensure!(param.do_neg_mining.is_none_or(|old| old == mines), Definition, "do_neg_mining contradicts mining_type");
    let is_plain = !mines && param.use_prior_for_matching();
    ensure!(
        param.share_location() || is_plain,
        Definition,
        "share_location: false needs mining_type: NONE and use_prior_for_matching"
    );
    let suppresses = mines && param.nms_param.is_some_and(|nms| nms.nms_threshold() > 0.0);
    ensure!(!suppresses, Definition, "the suppression of mined boxes is not supported; leave nms_param out");
    ensure!(param.sample_size() > 0, Definition, "sample_size must be at least 1");
    // RefineDet's first stage has no field that says so.
    let is_agnostic = param.map_object_to_agnostic() || (classes == 2 && param.objectness_score.is_some());
    let is_binary = (classes, background) == (2, 0);
    ensure!(is_binary || !is_agnostic, Definition, "to take all objects as one class, it needs two, background first");
    // As in the fork, a part that passes no gradient does not count.
    let counts = |bottom: usize| f32::from(setup.definition.propagate_down.get(bottom) != Some(&false));
    let weights = [counts(0) * param.loc_weight(), counts(1)];
    let normalization = normalization(&unweighted(setup)?, NormalizationMode::Valid);
    Logic::lowered(MultiBoxLoss { param, classes, mining, normalization, is_agnostic, weights })
}

impl MultiBoxLoss {
    /// The number of sets of offsets for each prior box.
    fn sets(&self) -> usize {
        if self.param.share_location() { 1 } else { self.classes }
    }

    /// The numbers of images and of prior boxes.
    fn counts(&self, io: &LayerIo<'_, '_>) -> Result<[usize; 2]> {
        let sizes = [axes::as_rows(&io.bottom(0).shape())?[0], box_coding::count_priors(&io.bottom(2).shape(), true)?];
        let operands = [
            ("offsets", 0, 4 * self.sets()),
            ("scores", 1, self.classes),
            ("objectness scores", OBJECTNESS, 2),
            ("first offsets", FIRST_OFFSETS, 4),
        ];
        for &(noun, bottom, each) in &operands[..io.bottom_count() - 2] {
            box_coding::check_bottom(noun, &io.bottom(bottom).shape(), sizes, each)?;
        }
        Ok(sizes)
    }

    /// Each object's image, or -1 if it does not count, and its corners. It makes the pass fail on a wrong row.
    fn checked_objects<'g>(&self, rows: Var<'g>, images: usize) -> [Var<'g>; 2] {
        let table = rows.permute(&[1, 0]);
        let field = |index: usize| table.slice(0, index, 1);
        let has_size = field(CORNERS + 2).greater(field(CORNERS)) * field(CORNERS + 3).greater(field(CORNERS + 1));
        let owners = has_size.select(field(IMAGE).trunc(), -1.0);
        let (is_there, class) = (owners.greater(-1.0), field(CLASS).trunc());
        let check = |values: Var<'_>, noun, limit, ignored| values.check_indices(IndexRange { noun, limit, ignored });
        check(owners, "an object's image", images, Some(-1));
        if !self.is_agnostic {
            check(is_there.select(class, 0.0), "an object's label", self.classes, None);
        }
        let as_background = is_there * class.equal(self.param.background_label_id() as f32);
        check(as_background.sum(), "the count of objects with the background's label", 1, None);
        let owners = if self.param.use_difficult_gt() { owners } else { field(DIFFICULT).select(-1.0, owners) };
        [owners, table.slice(0, CORNERS, 4)]
    }

    /// `errors` are in planes, and are 0 where they do not count.
    fn of_offsets<'g>(&self, errors: Var<'g>, sizes: [usize; 2]) -> Part<'g> {
        let (losses, slopes) = match self.param.loc_loss_type() {
            LocLossType::L2 => (errors.square() * 0.5, errors),
            LocLossType::SmoothL1 => {
                let size = errors.abs();
                (size.greater_or_equal(1.0).select(size - 0.5, size.square() * 0.5), errors.max(-1.0).min(1.0))
            }
        };
        Part { losses: losses.sum_along(&[0, 1, 4]).reshape(&sizes), slopes }
    }

    /// `scores` and `targets` are images x boxes x classes.
    fn of_scores<'g>(&self, scores: Var<'g>, targets: Var<'g>) -> Part<'g> {
        let (losses, estimates) = match self.param.conf_loss_type() {
            ConfLossType::Softmax => {
                let probabilities = scores.softmax(2);
                (-targets.select(probabilities, 0.0).sum_along(&[2]).max(f32::MIN_POSITIVE).ln(), probabilities)
            }
            ConfLossType::Logistic => {
                let each = scores * (scores.greater_or_equal(0.0) - targets) + (1.0 + (-scores.abs()).exp()).ln();
                (each.sum_along(&[2]), logistic(scores))
            }
        };
        Part { losses: losses.reshape(&scores.shape()[..2]), slopes: estimates - targets }
    }
}

impl Layer for MultiBoxLoss {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (param, builder) = (&self.param, io.builder());
        let sizes @ [images, boxes] = self.counts(io)?;
        let count = objects::count_rows(&io.bottom(3).shape())?;
        ensure!(count <= MAX_POSITIONS, Shape, "it has {count} objects; the limit is {MAX_POSITIONS}");
        let rows = if count == 0 { builder.filled(&[1, ROW], -1.0) } else { io.bottom(3).reshape(&[count, ROW]) };
        // A value for each image and box, shaped to go with planes and with scores.
        let for_planes = |values: Var<'g>| values.reshape(&[1, 1, images, boxes, 1]);
        let for_scores = |values: Var<'g>| values.reshape(&[images, boxes, 1]);

        let (offsets, variances) =
            (to_planes(io.bottom(0), [images, boxes, self.sets()]), of_priors(io.bottom(2), 1, boxes));
        let is_scaled = !param.encode_variance_in_target();
        let coding = Coding { kind: param.code_type(), variances: is_scaled.then_some(variances), border: 0.0 };
        let mut priors = of_priors(io.bottom(2), 0, boxes);
        if io.bottom_count() > FIRST_OFFSETS {
            priors = coding.decode(to_planes(io.bottom(FIRST_OFFSETS), [images, boxes, 1]), priors);
        }
        let mut candidates = if param.use_prior_for_matching() { priors } else { coding.decode(offsets, priors) };
        let is_outside = candidates.greater(1.0).max(builder.constant(0.0).greater(candidates));
        let candidate_sets = candidates.shape()[2];
        let mut may_be_negative = builder.constant(1.0);
        if param.ignore_cross_boundary_bbox() {
            let crosses = is_outside.reduce_to(Reduction::Max, &[1, 1, candidate_sets, boxes, 1]);
            candidates = crosses.select(0.0, candidates);
            may_be_negative = 1.0 - crosses.reshape(&[candidate_sets, boxes]);
        }

        let [owners, corners] = self.checked_objects(rows, images);
        let is_bipartite = param.match_type() == MatchType::Bipartite;
        let matching = Matching { threshold: if is_bipartite { f32::INFINITY } else { param.overlap_threshold() } };
        let [matches, overlaps] =
            candidates.reshape(&[4, candidate_sets, boxes]).match_boxes(owners, corners, images, matching);
        let is_matched = matches.greater_or_equal(0.0);
        let class = match self.is_agnostic {
            true => builder.constant(1.0),
            false => rows.slice(1, CLASS, 1).gather(matches).reshape(&sizes).trunc(),
        };
        let class = is_matched.select(class, param.background_label_id() as f32);

        let goals = to_planes(rows.slice(1, CORNERS, 4).gather(matches), [images, boxes, 1]);
        let mut counts = for_planes(is_matched);
        if !param.share_location() {
            counts = counts * for_planes(class).equal(builder.coordinate(&offsets.shape(), 4));
        }
        if param.bp_inside() {
            counts = counts * (1.0 - is_outside);
        }
        let unscaled = |values: Var<'g>| if is_scaled { values } else { values / variances };
        let of_offsets = self.of_offsets(counts.select(unscaled(offsets - coding.encode(goals, priors)), 0.0), sizes);

        let scores = io.bottom(1).reshape(&[images, boxes, self.classes]);
        let mut targets = for_scores(class).equal(builder.coordinate(&scores.shape(), 2));
        if (self.mining, param.conf_loss_type()) == (MiningType::None, ConfLossType::Logistic) {
            // The fork then leaves the background's target at 0.
            targets = targets * for_scores(is_matched);
        }
        let of_scores = self.of_scores(scores, targets);

        let mined = |is_eligible: Var<'g>, losses: Var<'g>, counts: Var<'g>| {
            let objectness = (io.bottom_count() > OBJECTNESS)
                .then(|| io.bottom(OBJECTNESS).reshape(&[images, boxes, 2]).slice(2, 1, 1).reshape(&sizes));
            let passes = objectness.map(|scores| scores.greater_or_equal(param.objectness_score()));
            passes.map_or(is_eligible, |passes| is_eligible * passes).select(losses, -1.0).mark_greatest(counts)
        };
        let is_chosen = match self.mining {
            MiningType::None => builder.filled(&sizes, 1.0),
            MiningType::MaxNegative => {
                let is_apart = builder.constant(param.neg_overlap()).greater(overlaps);
                let wanted = is_matched.sum_to(&[images, 1]) * param.neg_pos_ratio();
                is_matched + mined((1.0 - is_matched) * is_apart * may_be_negative, of_scores.losses, wanted)
            }
            MiningType::HardExample => {
                let has_objects = owners.equal(builder.coordinate(&[images, 1], 0)).sum_to(&[images, 1]).greater(0.0);
                let (losses, wanted) = (of_scores.losses + of_offsets.losses, has_objects * param.sample_size() as f32);
                mined(builder.constant(1.0), losses, wanted) * may_be_negative
            }
        };

        let normalizer = match self.normalization {
            NormalizationMode::Valid => (is_matched * is_chosen).sum(),
            NormalizationMode::Full => builder.constant((images * boxes) as f32),
            NormalizationMode::BatchSize => builder.constant(images as f32),
            NormalizationMode::None => builder.constant(1.0),
        };
        let [for_offsets, for_classes] = self.weights.map(|weight| weight / normalizer.max(1.0));
        io.save(GRADIENTS[0], to_rows(for_planes(is_chosen).select(unscaled(of_offsets.slopes) * for_offsets, 0.0)));
        io.save(GRADIENTS[1], for_scores(is_chosen).select(of_scores.slopes * for_classes, 0.0));
        Ok(vec![is_chosen.select(of_offsets.losses * for_offsets + of_scores.losses * for_classes, 0.0).sum()])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        for (bottom, name) in GRADIENTS.into_iter().enumerate() {
            io.set_bottom_diff(bottom, || io.saved(name) * io.top_diff(0));
        }
        (2..io.bottom_count()).for_each(|bottom| io.set_bottom_diff(bottom, || io.bottom(bottom).zeros_like()));
        Ok(())
    }
}
