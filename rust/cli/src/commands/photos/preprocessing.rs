//! The flags that say how a photo becomes a net's input.

use std::path::Path;

use ferrocaffe::definition::DataLayer;
use ferrocaffe::vision::{Mean, Preprocessor};
use ferrocaffe_data::{mean, read_mean};
use ferrocaffe_engine::{Result, ensure, error};

use crate::flags::{Arguments, Flag};

pub const MEAN: Flag =
    Flag::new("mean", "VALUES|FILE", "", "What to subtract from values of 0 to 255: numbers, or a mean image.");
pub const SCALE: Flag = Flag::new("scale", "VALUES", "", "What to multiply by after that, such as 0.017 or 1/255.");
pub const RGB: Flag = Flag::switch("rgb", "Order the channels red, green, blue, instead of blue first.");
pub const CROP: Flag = Flag::switch("crop", "Keep the image's proportions, and cut off what sticks out.");
pub const HEIGHT: Flag = Flag::new("height", "N", "", "The input's height, instead of the definition's.");
pub const WIDTH: Flag = Flag::new("width", "N", "", "The input's width, instead of the definition's.");
pub const RESIZE_HEIGHT: Flag = Flag::new("resize_height", "N", "", "Resize to this height, and then crop the centre.");
pub const RESIZE_WIDTH: Flag = Flag::new("resize_width", "N", "", "Resize to this width, and then crop the centre.");

/// What the flags say, before the net is known. Sizes are a height and a width.
pub struct Preprocessing<'a> {
    /// Numbers, or else the name of a file.
    mean: Option<Result<Vec<f32>, &'a str>>,
    scale: Option<Vec<f32>>,
    rgb: bool,
    crops: bool,
    pub size: [Option<usize>; 2],
    resized: [Option<usize>; 2],
    /// The photos are those that the net's own data layer reads.
    pub is_for_own_data: bool,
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

impl<'a> Preprocessing<'a> {
    pub fn from_flags(arguments: &'a Arguments) -> Result<Self> {
        let side = |flag: &Flag| {
            let side = arguments.is_on(flag).then(|| arguments.number(flag)).transpose()?;
            ensure!(side != Some(0), InvalidArgument, "-{} must be at least 1", flag.name);
            Ok(side)
        };
        let scale = |text| numbers(text).ok_or_else(|| error!(InvalidArgument, "-scale takes numbers, not \"{text}\""));
        Ok(Self {
            mean: arguments.optional(&MEAN).map(|mean| numbers(mean).ok_or(mean)),
            scale: arguments.optional(&SCALE).map(scale).transpose()?,
            rgb: arguments.is_on(&RGB),
            crops: arguments.is_on(&CROP),
            size: [side(&HEIGHT)?, side(&WIDTH)?],
            resized: [side(&RESIZE_HEIGHT)?, side(&RESIZE_WIDTH)?],
            is_for_own_data: false,
        })
    }

    /// For an input of these channels, height and width. What the flags leave open is as in the data layer.
    pub fn preprocessor(mut self, shape: [usize; 3], data_layer: Option<&DataLayer>) -> Result<Preprocessor> {
        let transform = data_layer.map(|layer| layer.transform.clone()).unwrap_or_default();
        let followed = data_layer.filter(|_| (self.size, self.resized) == Default::default());
        let keeps_scale = followed.is_some_and(|layer| {
            layer.only_crops && !self.crops && (self.is_for_own_data || layer.has_images_of_several_sizes())
        });
        if let Some(size) = followed.and_then(|layer| layer.size).filter(|_| !keeps_scale) {
            self.resized = size.map(Some);
        }
        let mean = match self.mean {
            None => read_mean(&transform)?,
            Some(Ok(values)) => Mean::Values(values),
            Some(Err(path)) => {
                let stored = mean::read(Path::new(path))?;
                Mean::from_array(&stored.shape, stored.data, shape[0], path)?
            }
        };
        let mut steps = Preprocessor::new(shape)?.with_mean(mean)?;
        if self.resized != [None; 2] {
            let [_, height, width] = steps.resized_shape();
            steps = steps.with_resize(self.resized[0].unwrap_or(height), self.resized[1].unwrap_or(width))?;
        }
        if self.rgb {
            steps = steps.with_rgb_order();
        }
        if self.crops {
            steps = steps.with_kept_proportions();
        }
        if keeps_scale {
            steps = steps.with_kept_scale();
        }
        steps.with_scale(self.scale.unwrap_or(vec![transform.scale()]))
    }
}
