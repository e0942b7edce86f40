//! Pixels that lie in someone else's memory, in any order of channels and with any stride.

use super::{Image, value_count};
use crate::{Error, Result};

/// The bytes of one pixel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChannelOrder {
    Gray,
    Bgr,
    Rgb,
    Bgra,
    Rgba,
    Argb,
    Abgr,
}

impl ChannelOrder {
    pub const ALL: [Self; 7] = [Self::Gray, Self::Bgr, Self::Rgb, Self::Bgra, Self::Rgba, Self::Argb, Self::Abgr];

    pub fn bytes(self) -> usize {
        match self {
            Self::Gray => 1,
            Self::Bgr | Self::Rgb => 3,
            Self::Bgra | Self::Rgba | Self::Argb | Self::Abgr => 4,
        }
    }

    /// Where blue, green, red and any alpha are.
    pub(super) fn offsets(self) -> [usize; 4] {
        match self {
            Self::Gray => [0; 4],
            Self::Bgr | Self::Bgra => [0, 1, 2, 3],
            Self::Rgb | Self::Rgba => [2, 1, 0, 3],
            Self::Argb => [3, 2, 1, 0],
            Self::Abgr => [1, 2, 3, 0],
        }
    }
}

/// How pixels lie in memory.
#[derive(Clone, Copy, Debug)]
pub struct PixelLayout {
    pub height: usize,
    pub width: usize,
    /// The bytes from the start of one row to the start of the next.
    pub stride: usize,
    pub order: ChannelOrder,
}

/// Bytes that fill a layout.
#[derive(Clone, Copy)]
pub struct Pixels<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) layout: PixelLayout,
}

impl<'a> Pixels<'a> {
    /// The last row needs no padding.
    pub fn new(bytes: &'a [u8], layout: PixelLayout) -> Result<Self> {
        let PixelLayout { height, width, stride, order } = layout;
        let row_bytes = value_count(order.bytes(), height, width)? / height;
        let needed = stride.saturating_mul(height - 1).saturating_add(row_bytes);
        if stride < row_bytes {
            return Err(Error::Format(format!("the stride is {stride} bytes, but a row has {row_bytes}")));
        }
        if bytes.len() < needed {
            let given = bytes.len();
            return Err(Error::Format(format!(
                "{height} rows at a stride of {stride} need {needed} bytes, not {given}"
            )));
        }
        Ok(Self { bytes, layout })
    }

    /// Height and width.
    pub fn size(&self) -> [usize; 2] {
        [self.layout.height, self.layout.width]
    }
}

impl Image {
    /// Fails unless it has 1, 3 or 4 channels.
    pub fn view(&self) -> Result<Pixels<'_>> {
        let Image { channels, height, width, .. } = *self;
        let order = match channels {
            1 => ChannelOrder::Gray,
            3 => ChannelOrder::Bgr,
            4 => ChannelOrder::Bgra,
            _ => return Err(Error::Format(format!("an image has 1, 3 or 4 channels, not {channels}"))),
        };
        Ok(Pixels { bytes: &self.pixels, layout: PixelLayout { height, width, stride: width * channels, order } })
    }
}
