//! The forms in which a photo arrives.

use std::path::PathBuf;

use ferrocaffe_engine::Result;
use ferrocaffe_proto::schema::Datum;

use crate::image::{self, ChannelOrder, ColorMode, Encoded, Image, Picture, PixelLayout, Pixels};
use crate::pipeline::Weight;

/// A photo that has not been looked at.
pub enum Photo {
    File(PathBuf),
    /// The contents of a file, which `name` stands for in errors.
    Encoded {
        bytes: Vec<u8>,
        name: String,
    },
    Raw {
        bytes: Box<dyn AsRef<[u8]> + Send>,
        layout: PixelLayout,
    },
}

impl Photo {
    /// The image in a database's record, which `name` stands for in errors.
    pub fn from_datum(datum: &Datum, name: &str) -> Result<Self> {
        if datum.encoded() {
            return Ok(Self::Encoded { bytes: image::joined(&[datum.data()])?, name: name.to_owned() });
        }
        let image = Image::from_datum(datum).map_err(|cause| image::within(name, cause))?;
        let [channels, height, width] = image.shape();
        let order = if channels == 1 { ChannelOrder::Gray } else { ChannelOrder::Bgr };
        let layout = PixelLayout { height, width, stride: channels * width, order };
        Ok(Self::Raw { bytes: Box::new(image.into_pixels()), layout })
    }

    /// The upright photo. `mode` and `defers` apply to files; see [`Picture::open`].
    pub(super) fn open(&self, mode: ColorMode, defers: bool) -> Result<Picture<'_>> {
        let open = |bytes, name| Picture::open(Encoded { bytes, mode, name }, defers, Image::decode);
        Ok(match self {
            Self::File(path) => open(image::read_file(path)?, path.to_string_lossy().into_owned())?,
            Self::Encoded { bytes, name } if defers => open(image::joined(&[bytes])?, name.clone())?,
            Self::Encoded { bytes, name } => Picture::Decoded(Image::decode(bytes, mode, name)?),
            Self::Raw { bytes, layout } => Picture::Lent(Pixels::new((**bytes).as_ref(), *layout)?),
        })
    }
}

impl Weight for Photo {
    fn bytes(&self) -> usize {
        match self {
            Self::File(_) => 0,
            Self::Encoded { bytes, .. } => bytes.len(),
            Self::Raw { bytes, layout } => (**bytes).as_ref().len().min(layout.height.saturating_mul(layout.stride)),
        }
    }
}
