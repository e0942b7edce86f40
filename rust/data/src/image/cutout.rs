//! The part of an image that a net sees: as bytes, or as a file that is left to a GPU's decoder.

use ferrocaffe_engine::images::{Jpeg, Source};

use super::formats::jpeg;
use super::{ColorMode, Image, Pixels, Scaling, budget, value_count};
use crate::Result;

/// [`Image::decode`] or [`Image::decode_for_training`].
pub(crate) type Decode = fn(&[u8], ColorMode, &str) -> Result<Image>;

/// An image file that has not been decoded.
pub(crate) struct Encoded {
    pub bytes: Vec<u8>,
    pub mode: ColorMode,
    /// For errors.
    pub name: String,
}

/// An upright image of a known shape.
pub(crate) enum Picture<'a> {
    Lent(Pixels<'a>),
    Decoded(Image),
    Deferred { file: Encoded, shape: [usize; 3], decode: Decode },
}

impl Picture<'_> {
    /// Decodes the file, unless it `defers` and a GPU's decoder is sure to take it.
    pub fn open(file: Encoded, defers: bool, decode: Decode) -> Result<Self> {
        let is_allowed = |&[channels, height, width]: &[usize; 3]| {
            matches!(budget::with_chosen_max_pixels(|| value_count(channels, height, width)), Ok(Ok(_)))
        };
        match defers.then(|| jpeg::shape_if_plain(&file.bytes, file.mode)).flatten().filter(is_allowed) {
            Some(shape) => Ok(Self::Deferred { file, shape, decode }),
            None => decode(&file.bytes, file.mode, &file.name).map(Self::Decoded),
        }
    }

    /// Channels, height and width.
    pub fn shape(&self) -> [usize; 3] {
        match self {
            Self::Lent(Pixels { layout, .. }) => [layout.order.bytes(), layout.height, layout.width],
            Self::Decoded(image) => image.shape(),
            Self::Deferred { shape, .. } => *shape,
        }
    }

    /// The part of the scaled image that has this shape.
    pub fn cut(self, scaling: Scaling, shape: [usize; 3]) -> Result<Cutout> {
        match self {
            Self::Lent(pixels) => pixels.scaled_planes(scaling, shape).map(Cutout::Planes),
            Self::Decoded(image) => image.view()?.scaled_planes(scaling, shape).map(Cutout::Planes),
            Self::Deferred { file: Encoded { bytes, mode, name }, shape: [_, height, width], decode } => {
                let taps = scaling.taps([height, width], [shape[1], shape[2]])?;
                let jpeg = Jpeg { bytes, size: [height, width], taps };
                Ok(Cutout::File(Box::new(Deferred { jpeg, scaling, mode, name, decode })))
            }
        }
    }
}

pub(crate) enum Cutout {
    /// One channel after another, blue first.
    Planes(Vec<u8>),
    File(Box<Deferred>),
}

/// With all that the host needs to decode the file after all.
pub(crate) struct Deferred {
    jpeg: Jpeg,
    scaling: Scaling,
    mode: ColorMode,
    name: String,
    decode: Decode,
}

impl Cutout {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Planes(planes) => planes.len(),
            Self::File(file) => file.jpeg.bytes.len(),
        }
    }

    /// `shape` is that of the cut.
    pub fn source(&self, [_, height, width]: [usize; 3]) -> Source<'_> {
        match self {
            Self::Planes(bytes) => Source::Planes { bytes, size: [height, width] },
            Self::File(file) => Source::Jpeg(&file.jpeg),
        }
    }

    /// Makes it planes.
    pub fn decode_on_host(&mut self, shape: [usize; 3]) -> Result<()> {
        if let Self::File(file) = self {
            let Deferred { jpeg, scaling, mode, name, decode } = &**file;
            // The file's size has been checked against the limit that applies to it.
            let pixels = jpeg.size[0] * jpeg.size[1];
            let image = budget::with_max_pixels(pixels, || decode(&jpeg.bytes, *mode, name))?;
            *self = Picture::Decoded(image).cut(*scaling, shape)?;
        }
        Ok(())
    }
}
