//! What SSD does to an image and its objects: distort, expand, sample a part, resize, crop and mirror.
//!
//! The geometry is drawn first. So only the pixels that will show are distorted, and the expanded image never exists.

mod colors;
mod samplers;

use ferrocaffe_engine::boxes::{self, Corners};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Result, ensure};
use ferrocaffe_proto::schema::emit_constraint::EmitType;
use ferrocaffe_proto::schema::resize_parameter::{InterpMode, PadMode, ResizeMode};
use ferrocaffe_proto::schema::{
    BatchSampler, DistortionParameter, EmitConstraint, ExpansionParameter, ResizeParameter, TransformationParameter,
};

use crate::image::{Image, Window};
use crate::preprocess::Crop;

const MAX_EXPANSION: f32 = 100.0;

#[derive(Clone, Copy, Debug)]
pub struct Object {
    pub label: i32,
    pub instance: i32,
    /// In shares of the image's sides.
    pub corners: Corners,
    pub is_difficult: bool,
}

pub struct Augmentation {
    distortion: Option<DistortionParameter>,
    expansion: Option<ExpansionParameter>,
    samplers: Vec<BatchSampler>,
    resize: Option<ResizeParameter>,
    emit: Option<EmitConstraint>,
}

fn between(rng: &mut Rng, least: f32, most: f32) -> f32 {
    least + (most - least) * rng.uniform()
}

/// A colour from one value for all channels, one for each, or none.
pub fn color(values: &[f32]) -> [u8; 4] {
    std::array::from_fn(|channel| channel.checked_rem(values.len()).map_or(0, |at| values[at].round() as u8))
}

/// The corners of a window, in shares of an image of this height and width.
fn shares(window: Window, size: [usize; 2]) -> Corners {
    std::array::from_fn(|at| {
        let axis = 1 - at % 2;
        (window.start[axis] + (at / 2 * window.size[axis]) as isize) as f32 / size[axis] as f32
    })
}

impl Augmentation {
    /// Takes its own settings out of `transform`.
    pub fn new(transform: &mut TransformationParameter, samplers: Vec<BatchSampler>) -> Result<Self> {
        let (distortion, expansion) = (transform.distort_param.take(), transform.expand_param.take());
        let (resize, emit) = (transform.resize_param.take(), transform.emit_constraint.take());
        distortion.iter().try_for_each(colors::check)?;
        samplers::check(&samplers)?;
        let ratio = expansion.unwrap_or_default().max_expand_ratio();
        ensure!(
            (1.0..=MAX_EXPANSION).contains(&ratio),
            Definition,
            "max_expand_ratio is {ratio}, not 1 to {MAX_EXPANSION}"
        );
        let has_size = resize.as_ref().is_none_or(|resize| resize.height() > 0 && resize.width() > 0);
        ensure!(has_size, Definition, "resize_param needs a height and a width");
        Ok(Self { distortion, expansion, samplers, resize, emit })
    }

    /// All steps up to the resizing. `fill` is the colour around an expanded image.
    pub fn apply(&self, mut image: Image, objects: &mut Vec<Object>, fill: [u8; 4], rng: &mut Rng) -> Result<Image> {
        let [_, height, width] = image.shape();
        let mut window = Window { start: [0; 2], size: [height, width] };
        if let Some(expansion) = self.expansion.filter(|expansion| rng.uniform() < expansion.prob()) {
            let ratio = between(rng, 1.0, expansion.max_expand_ratio());
            let size = window.size.map(|side| ((side as f32 * ratio) as usize).max(side));
            window = Window { start: [0, 1].map(|axis| -(rng.below(size[axis] - window.size[axis]) as isize)), size };
            self.project(objects, shares(window, [height, width]));
        }
        if let Some([left, top, right, bottom]) = samplers::draw(&self.samplers, objects, rng) {
            let pixels =
                |axis: usize, share: f32| ((share * window.size[axis] as f32).round() as usize).min(window.size[axis]);
            let size = [pixels(0, bottom - top).max(1), pixels(1, right - left).max(1)];
            let start =
                [(0, top), (1, left)].map(|(axis, at)| pixels(axis, at).min(window.size[axis] - size[axis]) as isize);
            self.project(objects, shares(Window { start, size }, window.size));
            window = Window { start: [0, 1].map(|axis| window.start[axis] + start[axis]), size };
        }

        let (rows, columns) = (window.covered(0, height), window.covered(1, width));
        if !rows.is_empty() && !columns.is_empty() && [rows.len(), columns.len()] != [height, width] {
            window.start = [window.start[0] - rows.start as isize, window.start[1] - columns.start as isize];
            image = image.crop(rows, columns)?;
        }
        self.distortion.iter().for_each(|param| colors::distort(&mut image, param, rng));
        match &self.resize {
            Some(resize) => self.resized(&image, window, resize, objects, fill, rng),
            None => Ok(image.resample(window, window.size, InterpMode::Linear, fill)?),
        }
    }

    fn resized(
        &self,
        image: &Image,
        window: Window,
        param: &ResizeParameter,
        objects: &mut Vec<Object>,
        fill: [u8; 4],
        rng: &mut Rng,
    ) -> Result<Image> {
        let (frame, [height, width]) = ([param.height(), param.width()].map(|side| side as usize), window.size);
        let method = param.interp_mode().nth(rng.below(param.interp_mode.len())).unwrap_or(InterpMode::Linear);
        let is_wider = width * frame[0] > height * frame[1];
        let size = match (param.resize_mode(), is_wider) {
            (ResizeMode::Warp, _) => frame,
            (ResizeMode::FitSmallSize, true) | (ResizeMode::FitLargeSizeAndPad, false) => {
                [frame[0], (width * frame[0] / height).max(1)]
            }
            _ => [(height * frame[1] / width).max(1), frame[1]],
        };
        let resized = image.resample(window, size, method, fill)?;
        if param.resize_mode() != ResizeMode::FitLargeSizeAndPad {
            return Ok(resized);
        }
        let start = [0, 1].map(|axis| -(((frame[axis] - size[axis]) / 2) as isize));
        self.project(objects, shares(Window { start, size: frame }, size));
        Ok(resized.remap(frame, color(&param.pad_value), |axis, place| {
            let (place, last) = (start[axis] + place as isize, size[axis] as isize - 1);
            let source = match param.pad_mode() {
                PadMode::Constant => Some(place).filter(|place| (0..=last).contains(place))?,
                PadMode::RepeatNearest => place.clamp(0, last),
                PadMode::Mirrored => last - (place.rem_euclid((2 * last).max(1)) - last).abs(),
            };
            Some(source as usize)
        })?)
    }

    /// Follows the crop to `part` of an image of the height and width `whole`, and its mirroring.
    pub fn crop(&self, objects: &mut Vec<Object>, crop: Crop, whole: [usize; 2], part: [usize; 2]) {
        self.project(objects, shares(Window { start: [crop.top as isize, crop.left as isize], size: part }, whole));
        for Object { corners, .. } in objects.iter_mut().filter(|_| crop.mirror) {
            (corners[0], corners[2]) = (1.0 - corners[2], 1.0 - corners[0]);
        }
    }

    /// Gives the objects in shares of a part of their image, and leaves out those that it shows too little of.
    fn project(&self, objects: &mut Vec<Object>, part: Corners) {
        objects.retain_mut(|Object { corners, .. }| {
            let is_emitted = self.emit.is_none_or(|emit| match emit.emit_type() {
                EmitType::Center => {
                    (0..2).all(|at| (part[at]..=part[at + 2]).contains(&((corners[at] + corners[at + 2]) / 2.0)))
                }
                EmitType::MinOverlap => samplers::coverage(corners, &part) > emit.emit_overlap(),
            });
            let share = |at: usize| (corners[at] - part[at % 2]) / (part[at % 2 + 2] - part[at % 2]);
            *corners = std::array::from_fn(|at| share(at).clamp(0.0, 1.0));
            is_emitted && boxes::area(corners, 0.0) > 0.0
        });
    }
}
