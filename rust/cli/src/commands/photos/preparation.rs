//! From a photo to a net's input: resize as OpenCV does, crop the centre, subtract the mean, and scale.

use std::path::Path;

use ferrocaffe_data::image::{ColorMode, Image};
use ferrocaffe_data::mean;
use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::shape::{self, describe};
use ferrocaffe_engine::{Result, ensure, error};

use crate::flags::{Arguments, Flag};

pub const MEAN: Flag =
    Flag::new("mean", "VALUES|FILE", "0", "What to subtract from values of 0 to 255: numbers, or a mean image.");
pub const SCALE: Flag = Flag::new("scale", "VALUES", "1", "What to multiply by after that, such as 0.017 or 1/255.");
pub const RGB: Flag = Flag::switch("rgb", "Order the channels red, green, blue, instead of blue first.");
pub const CROP: Flag = Flag::switch("crop", "Keep the image's proportions, and cut off what sticks out.");
pub const HEIGHT: Flag = Flag::new("height", "N", "", "The input's height, instead of the definition's.");
pub const WIDTH: Flag = Flag::new("width", "N", "", "The input's width, instead of the definition's.");
pub const RESIZE_HEIGHT: Flag = Flag::new("resize_height", "N", "", "Resize to this height, and then crop the centre.");
pub const RESIZE_WIDTH: Flag = Flag::new("resize_width", "N", "", "Resize to this width, and then crop the centre.");

/// What the flags say, before the net is known. Sizes are a height and a width.
pub struct Recipe<'a> {
    /// Numbers, or else the name of a file.
    mean: Result<Vec<f32>, &'a str>,
    scale: Vec<f32>,
    rgb: bool,
    crops: bool,
    size: [Option<usize>; 2],
    resized: [Option<usize>; 2],
}

pub struct Preparation {
    channels: usize,
    size: [usize; 2],
    resized: [usize; 2],
    /// One value for each channel, or an image of the resized size.
    mean: Vec<f32>,
    scale: Vec<f32>,
    rgb: bool,
    crops: bool,
}

/// A photo, as the net takes it.
pub struct Input {
    pub values: Vec<f32>,
    /// The height and the width of the upright photo.
    pub original: [usize; 2],
}

/// Numbers or fractions that commas separate.
fn numbers(list: &str) -> Option<Vec<f32>> {
    let number = |text: &str| {
        let (above, below) = text.split_once('/').unwrap_or((text, "1"));
        Some((above.trim().parse::<f64>().ok()? / below.trim().parse::<f64>().ok()?) as f32)
            .filter(|value| value.is_finite())
    };
    list.split(',').map(number).collect()
}

fn per_channel(flag: &Flag, values: Vec<f32>, channels: usize) -> Result<Vec<f32>> {
    let (name, given) = (flag.name, values.len());
    ensure!(given == 1 || given == channels, InvalidArgument, "-{name} has {given} values for {channels} channels");
    Ok(values.repeat(channels / given))
}

impl<'a> Recipe<'a> {
    pub fn from_flags(arguments: &'a Arguments) -> Result<Self> {
        let side = |flag: &Flag| {
            let side = arguments.is_on(flag).then(|| arguments.number(flag)).transpose()?;
            ensure!(side != Some(0), InvalidArgument, "-{} must be at least 1", flag.name);
            Ok(side)
        };
        let (mean, scale) = (arguments.required(&MEAN)?, arguments.required(&SCALE)?);
        Ok(Self {
            mean: numbers(mean).ok_or(mean),
            scale: numbers(scale).ok_or_else(|| error!(InvalidArgument, "-scale takes numbers, not \"{scale}\""))?,
            rgb: arguments.is_on(&RGB),
            crops: arguments.is_on(&CROP),
            size: [side(&HEIGHT)?, side(&WIDTH)?],
            resized: [side(&RESIZE_HEIGHT)?, side(&RESIZE_WIDTH)?],
        })
    }

    /// The height and the width, as far as the flags give them.
    pub fn size(&self) -> [Option<usize>; 2] {
        self.size
    }

    pub fn for_input(self, [channels, height, width]: [usize; 3]) -> Result<Preparation> {
        let or = |given: [Option<usize>; 2], usual: [usize; 2]| [0, 1].map(|axis| given[axis].unwrap_or(usual[axis]));
        let size = or(self.size, [height, width]);
        let (mean, resized) = match self.mean {
            Ok(values) => (per_channel(&MEAN, values, channels)?, or(self.resized, size)),
            Err(path) => {
                let (values, own) = read_mean(path, channels)?;
                let resized = or(self.resized, [0, 1].map(|axis| own[axis].max(size[axis])));
                if resized == own {
                    (values, resized)
                } else {
                    log::info!(
                        "The mean image is not {}, so the mean of each of its channels is used",
                        describe(&resized)
                    );
                    let average =
                        |plane: &[f32]| plane.iter().map(|&value| f64::from(value)).sum::<f64>() / plane.len() as f64;
                    (
                        values.chunks(own[0] * own[1]).map(|plane| average(plane) as f32).collect(),
                        or(self.resized, size),
                    )
                }
            }
        };
        let fits = (0..2).all(|axis| (1..=resized[axis]).contains(&size[axis]));
        ensure!(
            fits,
            InvalidArgument,
            "cannot crop {} from an image resized to {}",
            describe(&size),
            describe(&resized)
        );
        shape::check(&[channels, resized[0], resized[1]])?;
        Ok(Preparation {
            channels,
            size,
            resized,
            mean,
            scale: per_channel(&SCALE, self.scale, channels)?,
            rgb: self.rgb,
            crops: self.crops,
        })
    }
}

/// The values of a mean image, and its height and width.
fn read_mean(path: &str, channels: usize) -> Result<(Vec<f32>, [usize; 2])> {
    let stored = mean::read(Path::new(path))?;
    match stored.shape[..] {
        [own, height, width] | [1, own, height, width] if own == channels && height * width > 0 => {
            Ok((stored.data, [height, width]))
        }
        [own] if own == channels => Ok((stored.data, [1, 1])),
        _ => Err(error!(
            Shape,
            "{path} has shape {}, not that of an image of {channels} channels",
            describe(&stored.shape)
        )),
    }
}

impl Preparation {
    /// Where the crop starts along an axis.
    fn margin(&self, axis: usize) -> usize {
        (self.resized[axis] - self.size[axis]) / 2
    }

    /// A place along an axis of the input, from 0 to 1, in pixels of the photo. It does not allow for `-crop`.
    pub fn in_photo(&self, input: &Input, axis: usize, place: f32) -> f32 {
        let share = (self.margin(axis) as f32 + place * self.size[axis] as f32) / self.resized[axis] as f32;
        share.clamp(0.0, 1.0) * input.original[axis] as f32
    }

    pub fn apply(&self, path: &Path) -> Result<Input> {
        let Self { channels, size: [height, width], resized, .. } = *self;
        let photo = Image::read(path, ColorMode::color_if(channels == 3))?;
        let fit = if self.crops { Image::cover } else { Image::resize };
        let (image, mut values) = (fit(&photo, resized[0], resized[1])?, try_zeros(channels * height * width)?);
        let (pixels, means_per_channel) = (image.pixels(), self.mean.len() / channels);
        for (index, row) in values.chunks_exact_mut(width).enumerate() {
            let (channel, start) = (index / height, (index % height + self.margin(0)) * resized[1] + self.margin(1));
            let source = if self.rgb { channels - 1 - channel } else { channel };
            let means = &self.mean[channel * means_per_channel..][..means_per_channel];
            for (value, pixel) in row.iter_mut().zip(start..) {
                *value = (f32::from(pixels[pixel * channels + source]) - means.get(pixel).unwrap_or(&means[0]))
                    * self.scale[channel];
            }
        }
        Ok(Input { values, original: [photo.shape()[1], photo.shape()[2]] })
    }
}
