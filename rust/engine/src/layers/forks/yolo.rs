//! Yolov3DetectionOutput, from MobileNet-YOLO: turns YOLO's maps into the rows that DetectionOutput gives.
//!
//! For each box of a pixel, a map has x, y, width, height, objectness, and then a score for each class.

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::Yolov3DetectionOutputParameter;

use crate::boxes::{Corners, Suppression};
use crate::layers::{HostIo, HostLayer, Logic, Setup, axes};
use crate::shape::describe;
use crate::{Result, ensure};

const ROW: usize = 7;
const OBJECTNESS: usize = 4;

struct Yolo(Yolov3DetectionOutputParameter);

struct Candidate {
    /// From 1 on, as if there were a background.
    label: usize,
    score: f32,
    corners: Corners,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1.., 1..=1)?;
    super::refuse_in_place(setup)?;
    let (param, maps) =
        (setup.definition.yolov3_detection_output_param.clone().unwrap_or_default(), setup.bottoms.len());
    let (groups, boxes, scales) = (param.mask_group_num() as usize, param.num_box() as usize, &param.anchors_scale);
    ensure!(param.num_classes() > 0 && boxes > 0, Definition, "num_classes and num_box must be at least 1");
    ensure!(groups == maps, Definition, "mask_group_num is {groups}, but it has {maps} bottoms");
    let has_scales = scales.len() >= maps && !scales.contains(&0);
    ensure!(has_scales, Definition, "each of its {maps} bottoms needs a positive anchors_scale");
    let (masks, anchors) = (param.mask.len(), param.biases.len() / 2);
    ensure!(masks == maps * boxes, Definition, "mask is given {masks} times for {maps} bottoms of {boxes} boxes");
    let are_known = param.mask.iter().all(|&anchor| (anchor as usize) < anchors);
    ensure!(are_known, Definition, "a mask is beyond the {anchors} anchors that the biases give");
    (0..maps).for_each(|bottom| setup.set_forced_backward(bottom, false));
    Logic::host(Yolo(param))
}

fn logistic(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

impl Yolo {
    fn channels_per_box(&self) -> usize {
        OBJECTNESS + 1 + self.0.num_classes() as usize
    }

    fn images(&self, io: &HostIo) -> Result<usize> {
        let [images, ..] = axes::as_images(&io.bottoms[0].shape())?;
        let channels = self.channels_per_box().saturating_mul(self.0.num_box() as usize);
        for shape in io.bottoms.iter().map(|bottom| bottom.shape()) {
            let fits = axes::as_images(&shape)?[..2] == [images, channels];
            ensure!(fits, Shape, "shape {} is not {images} images of {channels} channels", describe(&shape));
        }
        Ok(images)
    }

    /// Adds what one image's part of a bottom has above the threshold.
    fn gather(&self, bottom: usize, map: &[f32], sides: [usize; 2], found: &mut Vec<Candidate>) -> Result<()> {
        let (Self(param), pixels, channels) = (self, sides[0] * sides[1], self.channels_per_box());
        let masks = &param.mask[bottom * param.num_box() as usize..][..param.num_box() as usize];
        for pixel in 0..pixels {
            for (index, &anchor) in masks.iter().enumerate() {
                let value = |channel: usize| map[(index * channels + channel) * pixels + pixel];
                let objectness = logistic(value(OBJECTNESS));
                if objectness < param.confidence_threshold() {
                    continue;
                }
                let corners = std::array::from_fn(|at| {
                    let (axis, cell) = (at % 2, [pixel % sides[0], pixel / sides[0]]);
                    let size = value(axis + 2).exp() * param.biases[2 * anchor as usize + axis];
                    let reach = size / param.anchors_scale[bottom] as f32 * if at < 2 { -0.5 } else { 0.5 };
                    (cell[axis] as f32 + logistic(value(axis)) + reach) / sides[axis] as f32
                });
                let candidate =
                    |label| Candidate { label, score: logistic(value(OBJECTNESS + label)) * objectness, corners };
                headroom::try_reserve(found, channels)?;
                let classes = (1..channels - OBJECTNESS).map(candidate);
                found.extend(classes.filter(|candidate| candidate.score > param.confidence_threshold()));
            }
        }
        Ok(())
    }
}

impl HostLayer for Yolo {
    /// The scores are not known yet, so the top gets one row.
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        self.images(io)?;
        io.tops[0].reshape(&[1, 1, 1, ROW])
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        // A box suppresses those of other classes too, and already at an overlap that equals the threshold.
        let suppression = Suppression { threshold: self.0.nms_threshold().next_down(), eta: 1.0, border: 0.0 };
        let mut rows = Vec::new();
        for image in 0..self.images(io)? {
            let mut found = Vec::new();
            for (index, bottom) in io.bottoms.iter().enumerate() {
                let [_, channels, height, width] = axes::as_images(&bottom.shape())?;
                let start = image * channels * height * width;
                bottom.data().read(|maps| self.gather(index, &maps[start..], [width, height], &mut found))??;
            }
            let _room = headroom::claim(2 * size_of_val(&found[..]), 2)?;
            found.sort_by(|a, b| b.score.total_cmp(&a.score));
            for (Candidate { label, score, .. }, corners) in
                suppression.apply(found.iter().map(|one| (one, one.corners)))
            {
                headroom::try_reserve(&mut rows, ROW)?;
                rows.extend([image as f32, *label as f32, *score].into_iter().chain(corners));
            }
        }
        io.tops[0].reshape(&[1, 1, rows.len() / ROW, ROW])?;
        io.tops[0].data().set(&rows)
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        super::pass_no_gradient(io)
    }
}
