//! From a decoder's pixels, red first and as stored, to OpenCV's.

use image::metadata::Orientation;

use super::{ColorMode, Image, allocate};
use crate::Result;

/// The weights of OpenCV's own decoders, in 14 bits.
pub fn opencv_gray([red, green, blue]: [u32; 3]) -> u32 {
    (4899 * red + 9617 * green + 1868 * blue + (1 << 13)) >> 14
}

/// The weights of `cvtColor`, in 15 bits.
pub fn cvt_color_gray([red, green, blue]: [u32; 3]) -> u32 {
    (9798 * red + 19235 * green + 3735 * blue + (1 << 14)) >> 15
}

impl Image {
    /// From gray or RGB, with or without alpha, to `channels` in OpenCV's order.
    pub(super) fn converted(mut self, channels: usize, to_gray: impl Fn([u32; 3]) -> u32) -> Result<Image> {
        if channels == self.channels {
            if channels >= 3 {
                self.pixels.chunks_exact_mut(channels).for_each(|pixel| pixel.swap(0, 2));
            }
            return Ok(self);
        }
        let mut pixels = allocate(channels, self.height, self.width)?;
        for (target, source) in pixels.chunks_exact_mut(channels).zip(self.pixels.chunks_exact(self.channels)) {
            let [red, green, blue] = *source.first_chunk().unwrap_or(&[source[0]; 3]);
            let alpha = if source.len().is_multiple_of(2) { source[source.len() - 1] } else { u8::MAX };
            match target {
                [gray] if source.len() < 3 => *gray = red,
                [gray] => *gray = to_gray([red, green, blue].map(u32::from)) as u8,
                _ => target.iter_mut().zip([blue, green, red, alpha]).for_each(|(value, new)| *value = new),
            }
        }
        Ok(Image { channels, pixels, ..self })
    }

    pub(super) fn upright_by_exif(self, exif: Option<&[u8]>, mode: ColorMode) -> Result<Image> {
        self.upright(exif.filter(|_| mode != ColorMode::Native).and_then(Orientation::from_exif_chunk))
    }

    pub(super) fn upright(self, orientation: Option<Orientation>) -> Result<Image> {
        // The flips apply to the stored image, before it is transposed.
        let (transpose, flip_rows, flip_columns) = match orientation.unwrap_or(Orientation::NoTransforms) {
            Orientation::NoTransforms => return Ok(self),
            Orientation::FlipHorizontal => (false, false, true),
            Orientation::Rotate180 => (false, true, true),
            Orientation::FlipVertical => (false, true, false),
            Orientation::Rotate90FlipH => (true, false, false),
            Orientation::Rotate90 => (true, true, false),
            Orientation::Rotate270FlipH => (true, true, true),
            Orientation::Rotate270 => (true, false, true),
        };
        let (height, width) = if transpose { (self.width, self.height) } else { (self.height, self.width) };
        let mut pixels = allocate(self.channels, height, width)?;
        for (index, pixel) in pixels.chunks_exact_mut(self.channels).enumerate() {
            let (row, column) = if transpose { (index % width, index / width) } else { (index / width, index % width) };
            let row = if flip_rows { self.height - 1 - row } else { row };
            let column = if flip_columns { self.width - 1 - column } else { column };
            pixel.copy_from_slice(&self.row(row)[column * self.channels..][..self.channels]);
        }
        Ok(Image { channels: self.channels, height, width, pixels })
    }
}
