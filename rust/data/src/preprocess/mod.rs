//! From a photo to a net's input: resize as OpenCV does, crop, order the channels, subtract the mean, and scale.

mod normalize;

use std::sync::Arc;

use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::shape::{self, count, describe};
use ferrocaffe_engine::{Result, ensure, error};
pub(crate) use normalize::Normalizer;
pub use normalize::{Crop, Mean};

use crate::image::{ColorMode, Image, Scaling};

/// The steps for one size of input. It is immutable and cheap to clone.
///
/// [`apply`](Self::apply) does them all. To keep samples as bytes, [`resize`](Self::resize) them first and
/// [`normalize`](Self::normalize) them later.
#[derive(Clone)]
pub struct Preprocessor {
    shape: [usize; 3],
    resized_shape: [usize; 3],
    keeps_proportions: bool,
    normalizer: Normalizer,
}

/// A photo as the net takes it.
pub struct Preprocessed {
    /// Of the shape [`Preprocessor::shape`].
    pub values: Vec<f32>,
    pub photo_height: usize,
    pub photo_width: usize,
}

impl Preprocessor {
    /// The preprocessor that only stretches photos to these channels, height and width.
    pub fn new(shape: [usize; 3]) -> Result<Self> {
        ensure!(
            matches!(shape, [1 | 3, (1..), (1..)]),
            Shape,
            "an image has 1 or 3 channels and at least one pixel, not the shape {}",
            describe(&shape)
        );
        let mean = Arc::new(Mean::Values(vec![0.0]));
        let normalizer = Normalizer { mean, scale: vec![1.0], reverses_channels: false };
        Self { shape, resized_shape: shape, keeps_proportions: false, normalizer }.checked()
    }

    /// Resizes to this larger size first, and then crops.
    pub fn with_resize(self, height: usize, width: usize) -> Result<Self> {
        Self { resized_shape: [self.shape[0], height, width], ..self }.checked()
    }

    /// Keeps the proportions when resizing, and cuts off what sticks out, like `blobFromImage`'s `crop`.
    pub fn with_kept_proportions(self) -> Self {
        Self { keeps_proportions: true, ..self }
    }

    /// With a mean image, photos are resized to its size.
    pub fn with_mean(mut self, mean: Mean) -> Result<Self> {
        match mean {
            Mean::Values(ref values) => self.check_per_channel("mean", values)?,
            Mean::Image { shape: [_, height, width], .. } => self.resized_shape = [self.shape[0], height, width],
        }
        self.normalizer.mean = Arc::new(mean);
        self.checked()
    }

    /// One factor, or one for each of the result's channels, which applies after the mean.
    pub fn with_scale(mut self, factors: Vec<f32>) -> Result<Self> {
        self.check_per_channel("scale", &factors)?;
        self.normalizer.scale = factors;
        Ok(self)
    }

    /// Orders the channels red, green, blue, instead of blue first.
    pub fn with_rgb_order(mut self) -> Self {
        self.normalizer.reverses_channels = true;
        self
    }

    fn check_per_channel(&self, noun: &str, values: &[f32]) -> Result<()> {
        let (given, channels) = (values.len(), self.shape[0]);
        let fits = given == 1 || given == channels;
        ensure!(fits, InvalidArgument, "the {noun} has {given} values for {channels} channels");
        Ok(())
    }

    fn checked(self) -> Result<Self> {
        let (size, resized) = (&self.shape[1..], self.resized_shape);
        ensure!(
            size[0] <= resized[1] && size[1] <= resized[2],
            Shape,
            "cannot crop {} from an image resized to {}",
            describe(size),
            describe(&resized[1..])
        );
        shape::check(&resized)?;
        if let Mean::Image { shape, values } = &*self.normalizer.mean {
            ensure!(
                *shape == resized,
                Shape,
                "the mean image has shape {shape:?}, but the resized image has {resized:?}"
            );
            ensure!(values.len() == count(shape), Shape, "{} values do not make the shape {shape:?}", values.len());
        }
        Ok(self)
    }

    /// The channels, height and width of the result.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// The channels, height and width before the crop.
    pub fn resized_shape(&self) -> [usize; 3] {
        self.resized_shape
    }

    /// How to decode an image file for it.
    pub fn color_mode(&self) -> ColorMode {
        ColorMode::color_if(self.shape[0] == 3)
    }

    pub fn centre_crop(&self) -> Crop {
        Crop::centre(self.resized_shape, self.shape)
    }

    /// All the steps, with the centre crop.
    pub fn apply(&self, photo: &Image) -> Result<Preprocessed> {
        let planes = self.resize(photo)?;
        let mut values = try_zeros(count(&self.shape))?;
        self.normalize(&planes, self.centre_crop(), &mut values)?;
        let [_, photo_height, photo_width] = photo.shape();
        Ok(Preprocessed { values, photo_height, photo_width })
    }

    /// The resized photo, one channel after another, blue first. Any transparency is ignored.
    pub fn resize(&self, photo: &Image) -> Result<Vec<u8>> {
        let [channels, height, width] = self.resized_shape;
        let scaling = self.scaling([photo.shape()[1], photo.shape()[2]]);
        let resized =
            photo.with_channels(channels)?.scaled_part(scaling, [height, width]).map_err(|cause| match cause {
                crate::Error::Format(cause) => error!(InvalidArgument, "{cause}"),
                other => other.into(),
            })?;
        Ok(resized.planes()?)
    }

    /// The steps after [`resize`](Self::resize). `out` has the size of the result.
    pub fn normalize(&self, planes: &[u8], crop: Crop, out: &mut [f32]) -> Result<()> {
        let (resized, shape) = (self.resized_shape, self.shape);
        ensure!(planes.len() == count(&resized), Shape, "{} bytes do not make {}", planes.len(), describe(&resized));
        ensure!(out.len() == count(&shape), Shape, "{} values cannot hold {}", out.len(), describe(&shape));
        let is_inside = crop.top <= resized[1] - shape[1] && crop.left <= resized[2] - shape[2];
        ensure!(is_inside, InvalidArgument, "{crop:?} reaches beyond an image of {}", describe(&resized));
        self.normalizer.apply(planes, resized, crop, out, shape);
        Ok(())
    }

    /// Takes the left, top, right and bottom of a box in `input`, from 0 to 1, to pixels within its photo.
    pub fn box_in_photo(&self, input: &Preprocessed, [left, top, right, bottom]: [f32; 4]) -> [f32; 4] {
        let (scaling, crop) = (self.scaling([input.photo_height, input.photo_width]), self.centre_crop());
        let in_photo = |axis: usize, offset: usize, side: usize, place: f32| {
            let scaled = (scaling.start[axis] + offset) as f32 + place * self.shape[axis + 1] as f32;
            (scaled / scaling.factors[axis] as f32).clamp(0.0, side as f32)
        };
        let row = |place| in_photo(0, crop.top, input.photo_height, place);
        let column = |place| in_photo(1, crop.left, input.photo_width, place);
        [column(left), row(top), column(right), row(bottom)]
    }

    fn scaling(&self, photo_size: [usize; 2]) -> Scaling {
        let [_, height, width] = self.resized_shape;
        let fit = if self.keeps_proportions { Scaling::cover } else { Scaling::stretch };
        fit(photo_size, [height, width])
    }
}
