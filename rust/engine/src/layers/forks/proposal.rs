//! Proposal, from Faster R-CNN: turns the scores and offsets of anchors into regions, best first.
//!
//! The third bottom, `im_info`, has each image's height, width and scale. The tops are rows of
//! (image, left, top, right, bottom) and their scores. How many there are depends on the values.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{LayerParameter, ProposalParameter};

use super::python::{self, Script};
use crate::boxes::{self, Corners, Suppression};
use crate::layers::{HostIo, HostLayer, Logic, Setup, axes};
use crate::shape::describe;
use crate::{Phase, Result, ensure};

const MAX_ANCHORS: usize = 4096;

pub struct Proposal {
    /// Those of the first pixel.
    pub anchors: Vec<Corners>,
    pub stride: f32,
    /// Of either side of a region, before the image was scaled.
    pub min_size: f32,
    /// How many regions enter the suppression, and how many remain.
    pub entering: usize,
    pub remaining: usize,
    pub threshold: f32,
    /// Its scores are then a column, and `im_info` has one scale for both axes.
    pub is_python: bool,
}

/// An anchor at a pixel. The greatest has the best score, and among equals the first place.
struct Candidate {
    score: f32,
    place: u32,
}

impl Ord for Candidate {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(other.place.cmp(&self.place))
    }
}

impl PartialOrd for Candidate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Candidate {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Candidate {}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(3..=3, 1..=2)?;
    super::refuse_in_place(setup)?;
    (0..3).for_each(|bottom| setup.set_forced_backward(bottom, false));
    Logic::host(Proposal::of(setup.definition)?)
}

/// What a Python layer takes from its `param_str`, and from its repository's default configuration.
fn python_settings(layer: &LayerParameter, script: Script) -> Result<ProposalParameter> {
    let [stride, base, scale, ratio] = python::settings(layer, ["feat_stride", "base_size", "scales", "ratios"])?;
    let (entering, remaining, threshold, min_size) = match (script, layer.phase()) {
        (Script::Ssh, Phase::Train) => (1000, 300, 0.3, 4),
        // Its caller does the suppression.
        (Script::Ssh, Phase::Test) => (1000, 1000, 1.0, 0),
        (_, Phase::Train) => (12_000, 2000, 0.7, 16),
        (_, Phase::Test) => (6000, 300, 0.7, 16),
    };
    Ok(ProposalParameter {
        feat_stride: python::whole_number("feat_stride", &stride)?,
        base_size: python::whole_number("base_size", &base)?,
        min_size: Some(min_size),
        ratio,
        scale,
        pre_nms_topn: Some(entering),
        post_nms_topn: Some(remaining),
        nms_thresh: Some(threshold),
    })
}

/// The anchors of the first pixel.
pub(super) fn anchors(param: &ProposalParameter, is_python: bool) -> Result<Vec<Corners>> {
    let ratios = if param.ratio.is_empty() { &[0.5, 1.0, 2.0][..] } else { &param.ratio };
    let scales = if param.scale.is_empty() { &[8.0, 16.0, 32.0][..] } else { &param.scale };
    let are_positive = ratios.iter().chain(scales).all(|&value| value > 0.0 && value.is_finite());
    ensure!(are_positive, Definition, "its ratios and scales must be positive");
    ensure!(ratios.len() * scales.len() <= MAX_ANCHORS, Definition, "it has more than {MAX_ANCHORS} anchors");
    // NumPy rounds halves to even numbers.
    let round = if is_python { f32::round_ties_even } else { f32::round };
    let (base, mut anchors) = (param.base_size() as f32, Vec::new());
    for ratio in ratios {
        let width = round((base * base / ratio).sqrt());
        anchors.extend(scales.iter().map(|scale| {
            let [across, down] = [width, round(width * ratio)].map(|side| (side * scale - 1.0) / 2.0);
            [-across, -down, across, down].map(|reach| (base - 1.0) / 2.0 + reach)
        }));
    }
    Ok(anchors)
}

impl Proposal {
    pub fn of(layer: &LayerParameter) -> Result<Self> {
        let script = Script::of(layer);
        let param = match script {
            Some(script) => python_settings(layer, script)?,
            None => layer.proposal_param.clone().unwrap_or_default(),
        };
        ensure!(param.nms_thresh() >= 0.0, Definition, "nms_thresh must not be negative");
        let limit = |count: u32| if count == 0 { i32::MAX as usize } else { count as usize };
        Ok(Self {
            anchors: anchors(&param, script.is_some())?,
            stride: param.feat_stride() as f32,
            min_size: param.min_size() as f32,
            entering: limit(param.pre_nms_topn()),
            remaining: limit(param.post_nms_topn()),
            threshold: param.nms_thresh(),
            is_python: script.is_some(),
        })
    }

    /// The columns of an `im_info` of this width that scale the least width and height.
    pub fn scale_columns(&self, columns: usize) -> [usize; 2] {
        [if columns > 3 && !self.is_python { 3 } else { 2 }, 2]
    }

    /// The number of images, the height and the width of the bottoms, and the length of a row of `im_info`.
    fn sizes(&self, io: &HostIo) -> Result<[usize; 4]> {
        let ([images, _, height, width], anchors) = (axes::as_images(&io.bottoms[0].shape())?, self.anchors.len());
        for (noun, bottom, each) in [("scores", 0, 2), ("offsets", 1, 4)] {
            let [given, needed] =
                [&io.bottoms[bottom].shape()[..], &[images, each * anchors, height, width]].map(describe);
            ensure!(given == needed, Shape, "its {noun} have shape {given}, but {anchors} anchors need {needed}");
        }
        Ok([images, height, width, info_columns(&io.bottoms[2].shape(), images)?])
    }

    fn shape_tops(&self, io: &HostIo, regions: usize) -> Result<()> {
        io.tops[0].reshape(&[regions, 5])?;
        io.tops.get(1).map_or(Ok(()), |scores| scores.reshape(&[regions, 1][..1 + usize::from(self.is_python)]))
    }

    /// The regions of one image that are large enough, with their scores, best first. The suppression mostly ends
    /// early, so each is sorted and decoded only when it is asked for.
    fn regions(
        &self,
        scores: &[f32],
        offsets: &[f32],
        info: &[f32],
        width: usize,
    ) -> impl Iterator<Item = (f32, Corners)> {
        let (anchors, image) = (self.anchors.len(), [info[1], info[0]]);
        let pixels = scores.len() / (2 * anchors);
        let least = self.scale_columns(info.len()).map(|column| self.min_size * info[column]);
        let mut candidates = Vec::with_capacity(pixels * anchors);
        for index in 0..anchors {
            let plane = scores[(anchors + index) * pixels..][..pixels].iter().enumerate();
            let numbers = plane.filter(|(_, score)| !score.is_nan());
            candidates
                .extend(numbers.map(|(pixel, &score)| Candidate { score, place: (pixel * anchors + index) as u32 }));
        }
        let mut candidates = BinaryHeap::from(candidates);
        let decode = move |Candidate { score, place }| {
            let (pixel, index) = (place as usize / anchors, place as usize % anchors);
            let shift = [pixel % width, pixel / width].map(|place| place as f32 * self.stride);
            let anchor = std::array::from_fn(|at| self.anchors[index][at] + shift[at % 2]);
            let offsets = std::array::from_fn(|at| offsets[(4 * index + at) * pixels + pixel]);
            let corners = boxes::regress(anchor, offsets, image);
            let is_large = (0..2).all(|axis| corners[axis + 2] - corners[axis] + 1.0 >= least[axis]);
            is_large.then_some((score, corners))
        };
        std::iter::from_fn(move || candidates.pop()).filter_map(decode).take(self.entering)
    }
}

/// The length of a row of `im_info`, which has one for each of so many images, or one for all.
pub(super) fn info_columns(shape: &[usize], images: usize) -> Result<usize> {
    let [rows, columns] = axes::as_rows(shape)?;
    let fits = (rows == 1 || rows == images) && columns >= 3;
    ensure!(fits, Shape, "im_info has shape {}, not a height, a width and a scale for each image", describe(shape));
    Ok(columns)
}

impl HostLayer for Proposal {
    /// The scores are not known yet, so the tops get as many rows as there can be.
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        let [images, height, width, _] = self.sizes(io)?;
        self.shape_tops(io, images * (height * width * self.anchors.len()).min(self.entering).min(self.remaining))
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let [images, height, width, columns] = self.sizes(io)?;
        let count = height * width * self.anchors.len();
        // The candidates and the boxes that stay, and the rows in vectors that grow by doubling.
        let _room = headroom::claim((2 + 4 * images) * count * size_of::<(f32, Corners)>(), 4)?;
        let [scores, offsets, info] = [0, 1, 2].map(|bottom| io.bottoms[bottom].data().to_vec());
        let (scores, offsets, info) = (scores?, offsets?, info?);
        let suppression = Suppression { threshold: self.threshold, eta: 1.0, border: 1.0 };
        let (mut rows, mut best) = (Vec::new(), Vec::new());
        for (image, info) in info.chunks_exact(columns).cycle().take(images).enumerate() {
            let own = |each: usize| image * each * count..(image + 1) * each * count;
            let regions = self.regions(&scores[own(2)], &offsets[own(4)], info, width);
            for (score, corners) in suppression.apply(regions).take(self.remaining) {
                rows.extend([image as f32].into_iter().chain(corners));
                best.push(score);
            }
        }
        self.shape_tops(io, best.len())?;
        io.tops.iter().zip([rows, best]).try_for_each(|(top, values)| top.data().set(&values))
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        super::pass_no_gradient(io)
    }
}
