//! Batches of images that a device turns into a net's input by itself, so that bytes travel instead of floats.

use crate::memory::BufferHandle;
use crate::shape::count;
use crate::{Result, ensure};

/// What decodes JPEG files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Decoder {
    /// It gives OpenCV's pixels.
    #[default]
    Cpu,
    /// That of the GPU on which the net runs.
    Gpu,
}

/// Where the part of a sample that the net sees begins, and whether it is flipped from left to right.
#[derive(Clone, Copy, Debug)]
pub struct Crop {
    pub top: usize,
    pub left: usize,
    pub mirror: bool,
}

impl Crop {
    /// The centre of a sample of the shape `whole`, for a result of the shape `part`.
    pub fn centre(whole: [usize; 3], part: [usize; 3]) -> Crop {
        Crop { top: (whole[1] - part[1]) / 2, left: (whole[2] - part[2]) / 2, mirror: false }
    }
}

/// The two source positions that bilinear resizing mixes for one target position. The weights add up to 2048.
#[derive(Clone, Copy, Debug)]
pub struct Taps {
    pub positions: [u32; 2],
    pub weights: [u16; 2],
}

/// A baseline JPEG file, and how to resize and crop it.
pub struct Jpeg {
    pub bytes: Vec<u8>,
    /// Height and width.
    pub size: [usize; 2],
    /// For each row, and for each column, of the result.
    pub taps: [Vec<Taps>; 2],
}

/// The bytes of one item, blue first. They are not mirrored yet.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// One channel after another, from the corner of the crop on. `size` is the height and width of a whole plane.
    Planes {
        bytes: &'a [u8],
        size: [usize; 2],
    },
    Jpeg(&'a Jpeg),
}

#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub source: Source<'a>,
    /// Its corner is that of the item within the mean.
    pub crop: Crop,
}

/// Each value of the result is `(byte - mean) * scale`.
pub struct Batch<'a> {
    /// Items beyond those that are given are zeros.
    pub shape: [usize; 4],
    pub items: &'a [Item<'a>],
    pub means: &'a [f32],
    /// The steps in `means` from one channel, row and column to the next.
    pub mean_strides: [usize; 3],
    /// One for each channel.
    pub scales: &'a [f32],
    pub reverses_channels: bool,
}

impl Batch<'_> {
    /// Fails unless the batch has so many values, and all that it refers to lies within its slices.
    pub(crate) fn check(&self, values: usize) -> Result<()> {
        let [items, channels, height, width] = self.shape;
        let is_whole = values > 0 && count(&self.shape) == values && self.items.len() <= items;
        ensure!(
            is_whole && self.scales.len() == channels,
            Internal,
            "a batch of images does not have its blob's shape"
        );
        let last = |strides: [usize; 3], top: usize, left: usize| {
            let place = [channels - 1, top.saturating_add(height - 1), left.saturating_add(width - 1)];
            strides.iter().zip(place).fold(0, |sum: usize, (stride, at)| sum.saturating_add(stride.saturating_mul(at)))
        };
        let fits = |&Item { source, crop }: &Item<'_>| {
            let has_pixels = match source {
                Source::Planes { bytes, size } => last([count(&size), size[1], 1], 0, 0) < bytes.len(),
                Source::Jpeg(Jpeg { size, taps, .. }) => {
                    let is_inside = |axis: usize| {
                        let mut positions = taps[axis].iter().flat_map(|tap| tap.positions);
                        taps[axis].len() == self.shape[2 + axis] && positions.all(|at| (at as usize) < size[axis])
                    };
                    matches!(channels, 1 | 3) && is_inside(0) && is_inside(1)
                }
            };
            has_pixels && last(self.mean_strides, crop.top, crop.left) < self.means.len()
        };
        ensure!(self.items.iter().all(fits), Internal, "an image of a batch is smaller than its crop");
        Ok(())
    }
}

/// A device's kernels for images. Any number of threads may use them, while the device runs passes.
///
/// # Safety
/// [`ImageWriter::write`] may write only the batch's values, and must have finished when it returns, even with an error.
pub unsafe trait ImageWriter: Send + Sync {
    /// Fails, with the remedy, unless it takes [`Source::Jpeg`].
    fn check_decoder(&self) -> Result<()>;

    /// An error of the kind `File` says that some JPEG file is not one that it decodes.
    ///
    /// # Safety
    /// The batch must have passed its check, and the buffer, in the backend's memory, must have room for it.
    unsafe fn write(&self, batch: &Batch<'_>, to: BufferHandle) -> Result<()>;
}
