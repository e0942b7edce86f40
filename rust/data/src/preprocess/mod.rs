//! From a photo to a net's input: resize as OpenCV does, crop, order the channels, subtract the mean, and scale.

mod normalize;
mod photo;

use std::borrow::Cow;
use std::sync::Arc;

use ferrocaffe_engine::images::Item;
pub use ferrocaffe_engine::images::{Crop, Decoder};
use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::shape::{self, count, describe};
use ferrocaffe_engine::{Backend, Blob, Result, context, ensure, error, settings};
use ferrocaffe_proto::limits::MAX_PIXELS;
pub use normalize::Mean;
pub(crate) use normalize::Normalizer;
pub use photo::Photo;

use crate::image::{self, ColorMode, Cutout, Image, Scaling};
use crate::pipeline::Weight;

/// The steps for one size of input. It is immutable and cheap to clone.
///
/// A photo stays bytes until the last step: [`prepare`](Self::prepare) it, and [`write`](Self::write) it later.
/// To choose the crop that late, [`resize`](Self::resize) it and [`normalize`](Self::normalize) it.
#[derive(Clone)]
pub struct Preprocessor {
    shape: [usize; 3],
    resized_shape: [usize; 3],
    keeps_proportions: bool,
    /// A photo that covers the resized shape is only cropped.
    keeps_scale: bool,
    /// The shape only bounds that of each photo.
    follows_photos: bool,
    normalizer: Normalizer,
    /// As it was given. The normalizer has its channels' means while it does not fit.
    mean: Arc<Mean>,
    max_pixels: usize,
    decoder: Decoder,
}

/// A photo that is resized and cropped.
pub struct Prepared {
    cutout: Cutout,
    /// Channels, height and width.
    pub shape: [usize; 3],
    pub photo_height: usize,
    pub photo_width: usize,
}

/// What a [`Preprocessor`] does to values. Each list has an entry for each channel of the result.
pub struct ChannelSteps {
    pub is_rgb: bool,
    /// Of a mean image, the mean of each channel.
    pub means: Vec<f32>,
    pub scales: Vec<f32>,
}

impl Weight for Prepared {
    fn bytes(&self) -> usize {
        self.cutout.bytes()
    }
}

impl Prepared {
    /// Decodes a file that was left to a GPU.
    pub fn decode_on_host(&mut self) -> Result<()> {
        Ok(image::within_budget(|| self.cutout.decode_on_host(self.shape))?)
    }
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
        let normalizer = Normalizer { mean: mean.clone(), scale: vec![1.0], reverses_channels: false };
        let (max_pixels, decoder) = (settings::max_pixels()?, settings::decoder()?);
        let (keeps_proportions, keeps_scale, follows_photos) = (false, false, false);
        Self {
            shape,
            resized_shape: shape,
            keeps_proportions,
            keeps_scale,
            follows_photos,
            normalizer,
            mean,
            max_pixels,
            decoder,
        }
        .checked()
    }

    /// Resizes to this larger size first, and then crops. Of a mean image of another size, each channel's mean is used.
    pub fn with_resize(self, height: usize, width: usize) -> Result<Self> {
        Self { resized_shape: [self.shape[0], height, width], ..self }.checked()
    }

    /// Keeps the proportions when resizing, and cuts off what sticks out, like `blobFromImage`'s `crop`.
    pub fn with_kept_proportions(self) -> Self {
        Self { keeps_proportions: true, ..self }
    }

    /// Crops the centre without resizing, as a data layer does. Only a photo that is too small for that is enlarged.
    pub fn with_kept_scale(self) -> Self {
        Self { keeps_proportions: true, keeps_scale: true, ..self }
    }

    /// Scales each photo, in its own proportions, until its shorter or its longer side is as long as the shape's. If
    /// both of those are multiples of 32, so are the photo's. Nothing changes where there is a crop or a mean image.
    pub fn with_shapes_of_photos(self) -> Self {
        let is_whole = self.shape == self.resized_shape && !self.keeps_proportions;
        Self { follows_photos: is_whole && matches!(*self.mean, Mean::Values(_)), ..self }
    }

    /// The steps, with a fixed shape, for a photo of this height and width.
    fn for_photo(&self, size: [usize; 2]) -> Cow<'_, Self> {
        const GRID: usize = 32;
        if !self.follows_photos {
            return Cow::Borrowed(self);
        }
        let [channels, height, width] = self.shape;
        let (short, long) = (height.min(width), height.max(width));
        let factor = (short as f64 / size[0].min(size[1]) as f64).min(long as f64 / size[0].max(size[1]) as f64);
        let unit = if short.is_multiple_of(GRID) && long.is_multiple_of(GRID) { GRID } else { 1 };
        let [height, width] =
            size.map(|side| ((side as f64 * factor).round() as usize / unit * unit).max(GRID.min(short)));
        let shape = [channels, height, width];
        Cow::Owned(Self { shape, resized_shape: shape, follows_photos: false, ..self.clone() })
    }

    /// Photos are resized to a mean image's size. If it is smaller than the result, each channel's mean is used.
    pub fn with_mean(mut self, mean: Mean) -> Result<Self> {
        match mean {
            Mean::Values(ref values) => self.check_per_channel("mean", values)?,
            Mean::Image { shape, ref values } => {
                let (given, channels) = (values.len(), self.shape[0]);
                let is_image = shape[0] == channels && given == count(&shape) && given > 0;
                ensure!(is_image, Shape, "{given} values of shape {shape:?} are no mean image of {channels} channels");
                if self.shape[1] <= shape[1] && self.shape[2] <= shape[2] {
                    self.resized_shape = shape;
                }
            }
        }
        Self { mean: Arc::new(mean), ..self }.checked()
    }

    /// Refuses photos with more pixels, instead of those beyond the setting `max_pixels`.
    pub fn with_max_pixels(self, max_pixels: usize) -> Result<Self> {
        let is_valid = (1..=MAX_PIXELS).contains(&max_pixels);
        ensure!(is_valid, InvalidArgument, "the limit is {max_pixels} pixels; expected 1 to {MAX_PIXELS}");
        Ok(Self { max_pixels, ..self })
    }

    /// Chooses what decodes JPEG files for a classifier or a detector, instead of the setting `decoder`.
    pub fn with_decoder(self, decoder: Decoder) -> Self {
        Self { decoder, ..self }
    }

    /// Whether to [`prepare_for_device`](Self::prepare_for_device). It fails if a decoder is asked for and missing.
    pub fn decodes_on(&self, backend: &dyn Backend) -> Result<bool> {
        context::decodes_on(backend, self.decoder)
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

    fn checked(mut self) -> Result<Self> {
        let (size, resized) = (&self.shape[1..], self.resized_shape);
        ensure!(
            size[0] <= resized[1] && size[1] <= resized[2],
            Shape,
            "cannot crop {} from an image resized to {}",
            describe(size),
            describe(&resized[1..])
        );
        shape::check(&resized)?;
        self.normalizer.mean = if self.mean.fits(resized) {
            self.mean.clone()
        } else {
            log::info!(
                "The mean image is not {}, so the mean of each of its channels is used",
                describe(&resized[1..])
            );
            Arc::new(self.mean.per_channel())
        };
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

    pub fn channel_steps(&self) -> ChannelSteps {
        let for_each = |values: &[f32]| values.iter().copied().cycle().take(self.shape[0]).collect();
        let (means, scales) = (for_each(&self.mean.channel_means()), for_each(&self.normalizer.scale));
        ChannelSteps { is_rgb: self.normalizer.reverses_channels, means, scales }
    }

    /// How to decode an image file for it.
    pub fn color_mode(&self) -> ColorMode {
        ColorMode::color_if(self.shape[0] == 3)
    }

    pub fn centre_crop(&self) -> Crop {
        Crop::centre(self.resized_shape, self.shape)
    }

    /// All the steps, with the centre crop.
    pub fn apply(&self, photo: &Photo) -> Result<Vec<f32>> {
        let prepared = self.prepare(photo)?;
        let mut values = try_zeros(count(&prepared.shape))?;
        self.write(&prepared, &mut values)?;
        Ok(values)
    }

    /// Decodes, resizes, and crops the centre. Any transparency is ignored.
    pub fn prepare(&self, photo: &Photo) -> Result<Prepared> {
        self.cut(photo, false)
    }

    /// As [`prepare`](Self::prepare), but it leaves a JPEG file to [`write_batch`](Self::write_batch) if it can.
    pub fn prepare_for_device(&self, photo: &Photo) -> Result<Prepared> {
        self.cut(photo, true)
    }

    fn cut(&self, photo: &Photo, defers: bool) -> Result<Prepared> {
        image::within_budget(|| {
            let picture = image::with_max_pixels(self.max_pixels, || photo.open(self.color_mode(), defers))?;
            let [_, photo_height, photo_width] = picture.shape();
            let steps = self.for_photo([photo_height, photo_width]);
            let (crop, shape) = (steps.centre_crop(), steps.shape);
            let scaling = steps.scaling([photo_height, photo_width]).shifted(crop.top, crop.left);
            Ok(Prepared { cutout: picture.cut(scaling, shape).map_err(blame_size)?, shape, photo_height, photo_width })
        })
    }

    fn item<'a>(&self, photo: &'a Prepared) -> Item<'a> {
        Item { source: photo.cutout.source(photo.shape), crop: self.centre_crop() }
    }

    /// The steps after [`prepare`](Self::prepare), by the same preprocessor. `out` has the size of the result.
    pub fn write(&self, photo: &Prepared, out: &mut [f32]) -> Result<()> {
        self.normalizer.apply_to_planes(&self.item(photo), out, photo.shape)
    }

    /// Makes `blob` a batch of this size that starts with the photos, on the backend's device if that pays. After an
    /// error of the kind `File` or `OutOfMemory`, the photos can still be [decoded on the host](Prepared::decode_on_host).
    pub fn write_batch(
        &self,
        blob: &Blob,
        photos: &[&Prepared],
        size: usize,
        backend: &dyn Backend,
        threads: usize,
    ) -> Result<()> {
        let (items, [channels, height, width]) = (Vec::from_iter(photos.iter().map(|one| self.item(one))), self.shape);
        self.normalizer.write_batch(blob, [size, channels, height, width], &items, backend, threads)
    }

    /// The resized photo, one channel after another, blue first. Any transparency is ignored.
    pub fn resize(&self, photo: &Image) -> Result<Vec<u8>> {
        let pixels = photo.view()?;
        pixels.scaled_planes(self.scaling(pixels.size()), self.resized_shape).map_err(blame_size)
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
    pub fn box_in_photo(&self, input: &Prepared, [left, top, right, bottom]: [f32; 4]) -> [f32; 4] {
        let size = [input.photo_height, input.photo_width];
        let (scaling, crop) = (self.for_photo(size).scaling(size), self.centre_crop());
        let in_photo = |axis: usize, offset: usize, side: usize, place: f32| {
            let scaled = (scaling.start[axis] + offset) as f32 + place * input.shape[axis + 1] as f32;
            (scaled / scaling.factors[axis] as f32).clamp(0.0, side as f32)
        };
        let row = |place| in_photo(0, crop.top, input.photo_height, place);
        let column = |place| in_photo(1, crop.left, input.photo_width, place);
        [column(left), row(top), column(right), row(bottom)]
    }

    fn scaling(&self, photo_size: [usize; 2]) -> Scaling {
        let [_, height, width] = self.resized_shape;
        if self.keeps_scale && photo_size[0] >= height && photo_size[1] >= width {
            return Scaling { factors: [1.0; 2], start: [(photo_size[0] - height) / 2, (photo_size[1] - width) / 2] };
        }
        let fit = if self.keeps_proportions { Scaling::cover } else { Scaling::stretch };
        fit(photo_size, [height, width])
    }
}

/// The size to resize to is at fault, if anything but memory is.
fn blame_size(cause: crate::Error) -> ferrocaffe_engine::Error {
    match cause {
        crate::Error::Format(cause) => error!(InvalidArgument, "{cause}"),
        other => other.into(),
    }
}
