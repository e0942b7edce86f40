//! DetectionEvaluate, from SSD: judges the rows of DetectionOutput by those of AnnotatedData.
//!
//! The top first has (-1, class, its number of objects, -1, -1) for each class, and then (image, class, score, whether
//! it is right, whether it is wrong) for each detection. A solver's test makes the mean average precision of them.

use std::collections::HashMap;
use std::path::Path;

use ferrocaffe_proto::schema::DetectionEvaluateParameter;
use ferrocaffe_proto::schema::resize_parameter::ResizeMode;
use ferrocaffe_proto::{encoding, files, headroom};

use super::objects::{self, CLASS, CORNERS, DIFFICULT, IMAGE};
use crate::boxes::{self, Corners};
use crate::layers::{HostIo, HostLayer, Logic, Setup};
use crate::shape::describe;
use crate::{Result, ensure, error};

pub const ROW: usize = 5;
const DETECTION: usize = 7;
const MAX_CLASSES: u32 = 1 << 20;

struct DetectionEvaluate {
    param: DetectionEvaluateParameter,
    /// The width and the height of each image of the test, if overlaps are to be counted in pixels.
    sizes: Vec<[f32; 2]>,
    /// Which of them the next batch starts with.
    next: usize,
}

struct Object {
    corners: Corners,
    counts: bool,
    is_found: bool,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=1)?;
    super::refuse_in_place(setup)?;
    (0..2).for_each(|bottom| setup.set_forced_backward(bottom, false));
    let param = setup.definition.detection_evaluate_param.clone().unwrap_or_default();
    let (classes, threshold) = (param.num_classes(), param.overlap_threshold());
    ensure!((1..=MAX_CLASSES).contains(&classes), Definition, "num_classes is {classes}, not 1 to {MAX_CLASSES}");
    ensure!(threshold > 0.0, Definition, "overlap_threshold is {threshold}, but must be positive");
    let sizes = param.name_size_file.as_deref().map(read_sizes).transpose()?.unwrap_or_default();
    let pads = param.resize_param.as_ref().is_some_and(|resize| resize.resize_mode() == ResizeMode::FitLargeSizeAndPad);
    ensure!(sizes.is_empty() || !pads, Definition, "name_size_file cannot be used with images that are padded");
    Logic::host(DetectionEvaluate { param, sizes, next: 0 })
}

/// From lines of a name, a height and a width.
fn read_sizes(path: &str) -> Result<Vec<[f32; 2]>> {
    let bytes = files::read_bytes(Path::new(path))?;
    let text = encoding::decode_list(&bytes, path, "a list")?;
    let _room = headroom::claim(8 * text.len(), 2)?;
    let size = |(number, line): (usize, &[u8])| {
        let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let mut sides = words.rev().map(|word| std::str::from_utf8(word).ok()?.parse::<u32>().ok());
        match (sides.next().flatten(), sides.next().flatten()) {
            (Some(width), Some(height)) => Ok([width as f32, height as f32]),
            _ => Err(error!(File, "{path}:{number}: expected a name, a height and a width")),
        }
    };
    (1..).zip(encoding::lines(&text)).filter(|(_, line)| !line.trim_ascii().is_empty()).map(size).collect()
}

impl DetectionEvaluate {
    fn is_object_class(&self, class: u32) -> bool {
        class < self.param.num_classes() && class != self.param.background_label_id()
    }

    fn classes(&self) -> impl Iterator<Item = u32> {
        (0..self.param.num_classes()).filter(|&class| self.is_object_class(class))
    }

    /// A box of an image of the batch, in pixels if its size is known.
    fn placed(&self, image: usize, corners: &[f32]) -> Corners {
        let size = self.next.saturating_add(image).checked_rem(self.sizes.len()).map(|index| self.sizes[index]);
        std::array::from_fn(|at| size.map_or(corners[at], |size| corners[at].clamp(0.0, 1.0) * size[at % 2]))
    }
}

impl HostLayer for DetectionEvaluate {
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        let shape = io.bottoms[0].shape();
        let has_rows = shape.last() == Some(&DETECTION);
        ensure!(has_rows, Shape, "its detections have shape {}, not rows of {DETECTION}", describe(&shape));
        objects::count_rows(&io.bottoms[1].shape())?;
        io.tops[0].reshape(&[1, 1, self.classes().count() + io.bottoms[0].count() / DETECTION, ROW])
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let (labels, detections) = (io.bottoms[1].data().to_vec()?, io.bottoms[0].data().to_vec()?);
        let _room = headroom::claim(64 * labels.len() + 16 * io.tops[0].count(), labels.len() / objects::ROW + 4)?;
        let (mut objects, mut counts) = (HashMap::<_, Vec<Object>>::new(), HashMap::<u32, usize>::new());
        let mut images = 1;
        let is_object = |row: &&[f32]| row[IMAGE] > -1.0 && (0..2).all(|at| row[CORNERS + at + 2] > row[CORNERS + at]);
        for row in labels.chunks_exact(objects::ROW).filter(is_object) {
            let (image, label) = (row[IMAGE] as usize, row[CLASS]);
            let is_known = label >= 0.0 && self.is_object_class(label as u32);
            ensure!(is_known, InvalidArgument, "an object has the label {label}: the background's, or no class's");
            let is_counted = self.param.evaluate_difficult_gt() || row[DIFFICULT] == 0.0;
            *counts.entry(label as u32).or_default() += usize::from(is_counted);
            let object = Object { corners: self.placed(image, &row[CORNERS..]), counts: is_counted, is_found: false };
            objects.entry((image, label as u32)).or_default().push(object);
            images = images.max(image.saturating_add(1));
        }

        let count_row = |class: u32| [-1.0, class as f32, counts.get(&class).map_or(0.0, |&n| n as f32), -1.0, -1.0];
        let mut rows: Vec<[f32; ROW]> = self.classes().map(count_row).collect();
        let is_detection = |row: &&[f32]| row[0] > -1.0 && row[1] > -1.0 && self.is_object_class(row[1] as u32);
        let mut found: Vec<&[f32]> = detections.chunks_exact(DETECTION).filter(is_detection).collect();
        found.sort_by(|a, b| a[0].total_cmp(&b[0]).then(a[1].total_cmp(&b[1])).then(b[2].total_cmp(&a[2])));
        let border = f32::from(!self.sizes.is_empty());
        for detection in found {
            let image = detection[0] as usize;
            let own = objects.get_mut(&(image, detection[1] as u32)).map_or(&mut [][..], Vec::as_mut_slice);
            let candidates = own.iter().map(|object| object.corners).enumerate();
            let closest = boxes::closest(&self.placed(image, &detection[3..]), candidates, border);
            let [right, wrong] = match closest.filter(|&(_, overlap)| overlap >= self.param.overlap_threshold()) {
                Some((index, _)) if !own[index].counts => [0.0, 0.0],
                Some((index, _)) if !std::mem::replace(&mut own[index].is_found, true) => [1.0, 0.0],
                _ => [0.0, 1.0],
            };
            rows.push([detection[0], detection[1], detection[2], right, wrong]);
            images = images.max(image.saturating_add(1));
        }
        self.next = self.next.saturating_add(images).checked_rem(self.sizes.len()).unwrap_or(0);
        io.tops[0].reshape(&[1, 1, rows.len(), ROW])?;
        io.tops[0].data().set(rows.as_flattened())
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        super::pass_no_gradient(io)
    }
}
