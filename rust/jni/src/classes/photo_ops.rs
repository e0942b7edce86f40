//! `PhotoOps`: photos, the boxes drawn on them, and the names of classes.

use std::sync::Arc;

use ferrocaffe_data::image::{ColorMode, Encoding, Image, Mark};
use ferrocaffe_data::labels;
use ferrocaffe_engine::error;

use crate::convert::Stateless;

fn mark((&[left, top, right, bottom, class], caption): (&[usize; 5], String)) -> Mark {
    Mark { corners: [left, top, right, bottom], class, caption }
}

natives! {
    "PhotoOps":

    fn parseLabels(_this: Stateless, file: Vec<u8>, source: String) -> Vec<String> {
        Ok(labels::parse(&file, &source)?)
    }

    fn decodePhoto(_this: Stateless, file: Vec<u8>, source: String, color: bool, trains: bool) -> Arc<Image> {
        let decode = if trains { Image::decode_for_training } else { Image::decode };
        Ok(Arc::new(decode(&file, ColorMode::color_if(color), &source)?))
    }

    fn wrapPhoto(_this: Stateless, pixels: Vec<u8>, channels: usize, height: usize, width: usize) -> Arc<Image> {
        Image::new(channels, height, width, pixels).map(Arc::new).map_err(|cause| error!(InvalidArgument, "{cause}"))
    }

    fn shape(_this: Stateless, photo: Arc<Image>) -> Vec<usize> {
        Ok(photo.shape().to_vec())
    }

    fn resize(_this: Stateless, photo: Arc<Image>, height: usize, width: usize, crops: bool) -> Vec<u8> {
        let resized = if crops { photo.cover(height, width) } else { photo.resize(height, width) };
        let refusal = |cause| match cause {
            ferrocaffe_data::Error::Format(cause) => error!(InvalidArgument, "{cause}"),
            other => other.into(),
        };
        Ok(resized.map_err(refusal)?.to_datum()?.data.unwrap_or_default())
    }

    fn draw(_this: Stateless, file: Vec<u8>, boxes: Vec<usize>, captions: Vec<String>, format: String) -> Vec<u8> {
        let encoding = Encoding::named(&format).map_err(|cause| error!(InvalidArgument, "{cause}"))?;
        let mut picture = Image::decode(&file, ColorMode::Color, "the image in memory")?;
        picture.mark(&boxes.as_chunks().0.iter().zip(captions).map(mark).collect::<Vec<_>>());
        Ok(picture.encode(encoding)?)
    }
}
