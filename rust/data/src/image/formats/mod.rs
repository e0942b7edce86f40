//! One module for each file format. A library decodes it, and the module makes OpenCV's pixels of the result.

pub mod bmp;
pub mod gif;
pub mod jpeg;
pub mod png;
pub mod pnm;
pub mod tiff;
pub mod webp;

use std::io;

use image::{ImageError, ImageFormat};

use super::within;
use crate::Error;

pub fn of(bytes: &[u8]) -> Option<ImageFormat> {
    let is_big_tiff = bytes.starts_with(b"II+\0") || bytes.starts_with(b"MM\0+");
    if is_big_tiff { Some(ImageFormat::Tiff) } else { image::guess_format(bytes).ok() }
}

/// Why a file cannot be decoded.
pub enum Fault {
    Truncated,
    Other(Error),
}

impl Fault {
    pub fn of(self, source: &str) -> Error {
        let place = format_args!("{source}: cannot decode the image");
        match self {
            Fault::Truncated => Error::format(place, "the file is truncated, so pixels are missing"),
            Fault::Other(cause) => within(place, cause),
        }
    }
}

impl From<Error> for Fault {
    fn from(cause: Error) -> Fault {
        Fault::Other(cause)
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Fault {
        Error::Format(cause).into()
    }
}

impl From<&str> for Fault {
    fn from(cause: &str) -> Fault {
        cause.to_owned().into()
    }
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Fault {
        if cause.kind() == io::ErrorKind::UnexpectedEof { Fault::Truncated } else { cause.to_string().into() }
    }
}

impl From<ImageError> for Fault {
    fn from(cause: ImageError) -> Fault {
        match cause {
            ImageError::IoError(cause) => cause.into(),
            other => other.to_string().into(),
        }
    }
}
