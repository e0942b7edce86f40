//! The Datum: one labelled sample, as raw bytes, floats or an image file.

use std::borrow::Cow;
use std::path::Path;

use ferrocaffe_proto::schema::Datum;
use ferrocaffe_proto::{files, limits};

use crate::image::{ColorMode, Encoding, Image, within};
use crate::{Error, Result};

/// How [`from_image_file`] stores an image.
#[derive(Clone, Copy)]
pub struct ImageOptions {
    pub mode: ColorMode,
    /// The height and width to resize to.
    pub size: Option<(usize, usize)>,
    /// Store an image file in this format, not raw pixels.
    pub encoding: Option<Encoding>,
}

/// Caffe's `ReadImageToDatum`. A file that already has the wanted encoding and needs no resizing is stored unchanged,
/// whatever its colours.
pub fn from_image_file(path: &Path, label: i32, options: ImageOptions) -> Result<Datum> {
    let (bytes, source) = (files::read_bytes(path)?, path.to_string_lossy());
    let mut image = Image::decode_for_training(&bytes, options.mode, &source)?;
    if let Some((height, width)) = options.size {
        image = image.resize(height, width).map_err(|cause| within(&source, cause))?;
    }
    match options.encoding {
        None => Ok(Datum { label: Some(label), ..image.to_datum()? }),
        Some(encoding) if options.size.is_none() && encoding.matches(&bytes) => Ok(encoded(bytes, label)),
        Some(encoding) => Ok(encoded(image.encode(encoding).map_err(|cause| within(&source, cause))?, label)),
    }
}

/// A Datum that holds the bytes of an image file.
pub fn encoded(file: Vec<u8>, label: i32) -> Datum {
    Datum { data: Some(file), label: Some(label), encoded: Some(true), ..Datum::default() }
}

/// `datum` with raw values: itself, unless it holds an image file. `source` names it in errors.
pub fn decoded<'a>(datum: &'a Datum, mode: ColorMode, source: &str) -> Result<Cow<'a, Datum>> {
    if !datum.encoded() {
        return Ok(Cow::Borrowed(datum));
    }
    Ok(Cow::Owned(Datum { label: datum.label, ..Image::decode_for_training(datum.data(), mode, source)?.to_datum()? }))
}

/// The channels, height and width of a raw Datum, after checking that its values fill them.
pub fn shape(datum: &Datum) -> Result<[usize; 3]> {
    let claimed = [datum.channels(), datum.height(), datum.width()];
    if claimed.iter().any(|&size| size <= 0) {
        return Err(Error::Format(format!("a Datum's channels, height and width must be positive, not {claimed:?}")));
    }
    let shape = claimed.map(|size| size as usize);
    let count = limits::element_count(&shape).map_err(Error::Format)?;
    let found = if datum.data().is_empty() { datum.float_data.len() } else { datum.data().len() };
    if found < count {
        return Err(Error::Format(format!("a Datum of shape {shape:?} needs {count} values, but holds {found}")));
    }
    Ok(shape)
}
