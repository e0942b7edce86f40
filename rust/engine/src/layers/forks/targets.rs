//! Faster R-CNN's AnchorTargetLayer and ProposalTargetLayer: they draw the anchors and the regions that one image
//! trains, and give their labels and offsets. The figures are those of its configuration for training end to end.
//!
//! Objects are rows of (left, top, right, bottom, class), in pixels.

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::ProposalParameter;

use super::{proposal, python};
use crate::boxes::{self, Corners};
use crate::layers::{HostIo, HostLayer, Logic, Setup, axes};
use crate::memory::try_zeros;
use crate::random::Rng;
use crate::shape::describe;
use crate::{Blob, Result, context, ensure, error};

const ANCHORS: usize = 256;
const POSITIVE_ANCHORS: usize = 128;
const POSITIVE_OVERLAP: f32 = 0.7;
const NEGATIVE_OVERLAP: f32 = 0.3;

const REGIONS: usize = 128;
const FOREGROUND_REGIONS: usize = 32;
const FOREGROUND_OVERLAP: f32 = 0.5;
/// What a region's offsets are divided by.
const DEVIATIONS: Corners = [0.1, 0.1, 0.2, 0.2];

/// A bottom that must hold rows of five.
fn rows_of(blob: &Blob, noun: &str) -> Result<Vec<[f32; 5]>> {
    let shape = blob.shape();
    ensure!(axes::as_rows(&shape)?[1] == 5, Shape, "its {noun} have shape {}, not rows of 5", describe(&shape));
    Ok(blob.data().read(|values| headroom::try_copy(values.as_chunks().0))??)
}

fn corners_at(row: &[f32; 5], start: usize) -> Corners {
    std::array::from_fn(|at| row[start + at])
}

/// The object that a box overlaps most, and that overlap.
fn closest<'a>(corners: &Corners, objects: &'a [[f32; 5]]) -> Option<(&'a [f32; 5], f32)> {
    boxes::closest(corners, objects.iter().map(|object| (object, corners_at(object, 0))), 1.0)
}

/// Leaves at most so many, at random and in their order.
fn thin<T>(items: &mut Vec<T>, mut wanted: usize, rng: &mut Rng) {
    let mut left = items.len();
    items.retain(|_| {
        let stays = rng.below(left) < wanted;
        (left, wanted) = (left - 1, wanted - usize::from(stays));
        stays
    });
}

fn prepare(setup: &mut Setup<'_>) -> Result<Rng> {
    super::refuse_in_place(setup)?;
    (0..setup.bottoms.len()).for_each(|bottom| setup.set_forced_backward(bottom, false));
    Ok(context::fork_rng())
}

/// From the anchors' scores, for their shape, the objects and `im_info`: labels of 1, 0, or -1 for anchors that do not
/// count; offsets; and the two weights of SmoothL1Loss.
struct AnchorTarget {
    anchors: Vec<Corners>,
    stride: f32,
    /// How far an anchor may reach beyond the image.
    border: f32,
    rng: Rng,
}

pub(super) fn create_for_anchors(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(3..=4, 4..=4)?;
    let keys = ["feat_stride", "base_size", "scales", "ratios", "allowed_border"];
    let [stride, base, scale, ratio, border] = python::settings(setup.definition, keys)?;
    let param = ProposalParameter {
        feat_stride: python::whole_number("feat_stride", &stride)?,
        base_size: python::whole_number("base_size", &base)?,
        ratio,
        scale,
        ..ProposalParameter::default()
    };
    let (anchors, stride) = (proposal::anchors(&param, true)?, param.feat_stride() as f32);
    Logic::host(AnchorTarget { anchors, stride, border: border.first().copied().unwrap_or(0.0), rng: prepare(setup)? })
}

impl HostLayer for AnchorTarget {
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        let ([images, _, height, width], anchors) = (axes::as_images(&io.bottoms[0].shape())?, self.anchors.len());
        ensure!(images == 1, Shape, "it takes one image at a time, not {images}");
        proposal::info_columns(&io.bottoms[2].shape(), 1)?;
        io.tops[0].reshape(&[1, 1, anchors * height, width])?;
        io.tops[1..].iter().try_for_each(|top| top.reshape(&[1, 4 * anchors, height, width]))
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let [_, _, height, width] = axes::as_images(&io.bottoms[0].shape())?;
        let (objects, info, pixels) =
            (rows_of(&io.bottoms[1], "objects")?, io.bottoms[2].data().to_vec()?, height * width);
        let count = self.anchors.len() * pixels;
        let _room = headroom::claim(10 * count * size_of::<usize>(), 4)?;
        let anchor = |index: usize| -> Corners {
            let shift = [index % pixels % width, index % pixels / width].map(|place| place as f32 * self.stride);
            std::array::from_fn(|at| self.anchors[index / pixels][at] + shift[at % 2])
        };
        let is_inside = |[left, top, right, bottom]: Corners| {
            left.min(top) >= -self.border && right < info[1] + self.border && bottom < info[0] + self.border
        };
        let inside: Vec<usize> = (0..count).filter(|&index| is_inside(anchor(index))).collect();
        let overlap = |index: usize, object: &[f32; 5]| boxes::overlap(&anchor(index), &corners_at(object, 0), 1.0);
        let greatest = |object| inside.iter().map(|&index| overlap(index, object)).fold(0.0, f32::max);
        let greatest: Vec<f32> = objects.iter().map(greatest).collect();

        let (mut positives, mut negatives, mut offsets) = (Vec::new(), Vec::new(), try_zeros(4 * count)?);
        let places = |index: usize| (0..4).map(move |at| (index / pixels * 4 + at) * pixels + index % pixels);
        for &index in &inside {
            let closest = closest(&anchor(index), &objects);
            if let Some((object, _)) = closest {
                let own = boxes::offsets(&anchor(index), &corners_at(object, 0));
                places(index).zip(own).for_each(|(place, offset)| offsets[place] = offset);
            }
            // The script also takes every anchor for the best of an object that none overlaps.
            let is_best =
                objects.iter().zip(&greatest).any(|(object, &most)| most > 0.0 && overlap(index, object) == most);
            match closest.map_or(0.0, |(_, overlap)| overlap) {
                most if is_best || most >= POSITIVE_OVERLAP => positives.push(index),
                most if most < NEGATIVE_OVERLAP => negatives.push(index),
                _ => {}
            }
        }
        thin(&mut positives, POSITIVE_ANCHORS, &mut self.rng);
        thin(&mut negatives, ANCHORS - positives.len(), &mut self.rng);

        let chosen = || positives.iter().chain(&negatives).copied();
        io.tops[0].data().overwrite(|labels| {
            labels.fill(-1.0);
            chosen().enumerate().for_each(|(rank, index)| labels[index] = f32::from(rank < positives.len()));
        })?;
        io.tops[1].data().set(&offsets)?;
        let all = chosen().count();
        for (top, count, weight) in [(2, positives.len(), 1.0), (3, all, 1.0 / all as f32)] {
            io.tops[top].data().overwrite(|weights| {
                weights.fill(0.0);
                chosen().take(count).flat_map(places).for_each(|place| weights[place] = weight);
            })?;
        }
        Ok(())
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        super::pass_no_gradient(io)
    }
}

/// From proposals and objects: the regions that are drawn, the foreground first; their labels; offsets in the place of
/// each one's class; and the two weights of SmoothL1Loss.
struct ProposalTarget {
    classes: usize,
    rng: Rng,
}

pub(super) fn create_for_proposals(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 5..=5)?;
    let [classes] = python::settings(setup.definition, ["num_classes"])?;
    let classes = python::whole_number("num_classes", &classes)?;
    let classes = classes.ok_or_else(|| error!(Definition, "param_str has no num_classes"))? as usize;
    Logic::host(ProposalTarget { classes, rng: prepare(setup)? })
}

impl ProposalTarget {
    fn shape_tops(&self, io: &HostIo, regions: usize) -> Result<()> {
        io.tops[0].reshape(&[regions, 5])?;
        io.tops[1].reshape(&[regions])?;
        io.tops[2..].iter().try_for_each(|top| top.reshape(&[regions, 4 * self.classes]))
    }
}

impl HostLayer for ProposalTarget {
    /// The tops get as many rows as there can be.
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        self.shape_tops(io, REGIONS)
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let (proposals, objects) = (rows_of(&io.bottoms[0], "regions")?, rows_of(&io.bottoms[1], "objects")?);
        ensure!(proposals.iter().all(|row| row[0] == 0.0), InvalidArgument, "it takes the regions of one image only");
        let _room = headroom::claim(128 * (proposals.len() + objects.len()), 2)?;
        let regions =
            proposals.iter().map(|row| corners_at(row, 1)).chain(objects.iter().map(|row| corners_at(row, 0)));
        let paired = regions.map(|corners| {
            (
                corners,
                closest(&corners, &objects).filter(|&(_, overlap)| overlap >= FOREGROUND_OVERLAP).map(|best| best.0),
            )
        });
        let (mut drawn, mut background): (Vec<_>, Vec<_>) = paired.partition(|(_, object)| object.is_some());
        thin(&mut drawn, FOREGROUND_REGIONS, &mut self.rng);
        thin(&mut background, REGIONS - drawn.len(), &mut self.rng);
        drawn.append(&mut background);

        self.shape_tops(io, drawn.len())?;
        let (mut offsets, mut weights) = (try_zeros(io.tops[2].count())?, try_zeros(io.tops[2].count())?);
        let (mut rows, mut labels) = (Vec::new(), Vec::new());
        for (index, (corners, object)) in drawn.into_iter().enumerate() {
            rows.extend([0.0].into_iter().chain(corners));
            labels.push(object.map_or(0.0, |object| object[4]));
            let Some(object) = object.filter(|object| object[4] >= 1.0) else { continue };
            // R-FCN has one set of offsets for all its classes, and says so with two classes.
            let (class, classes) = (if self.classes == 2 { 1 } else { object[4] as usize }, self.classes);
            ensure!(class < classes, InvalidArgument, "an object has the label {class}, but num_classes is {classes}");
            for (at, offset) in boxes::offsets(&corners, &corners_at(object, 0)).into_iter().enumerate() {
                let place = 4 * (index * classes + class) + at;
                (offsets[place], weights[place]) = (offset / DEVIATIONS[at], 1.0);
            }
        }
        let values = [&rows, &labels, &offsets, &weights, &weights];
        io.tops.iter().zip(values).try_for_each(|(top, values)| top.data().set(values))
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        super::pass_no_gradient(io)
    }
}
