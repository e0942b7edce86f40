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

    fn wrapPhoto(_this: Stateless, pixels: Vec<u8>, channels: usize, height: usize, width: usize) -> Arc<Image> {
        Image::new(channels, height, width, pixels).map(Arc::new).map_err(|cause| error!(InvalidArgument, "{cause}"))
    }

    fn draw(_this: Stateless, file: Vec<u8>, boxes: Vec<usize>, captions: Vec<String>, format: String) -> Vec<u8> {
        let encoding = Encoding::named(&format).map_err(|cause| error!(InvalidArgument, "{cause}"))?;
        let mut picture = Image::decode(&file, ColorMode::Color, "the image in memory")?;
        picture.mark(&boxes.as_chunks().0.iter().zip(captions).map(mark).collect::<Vec<_>>());
        Ok(picture.encode(encoding)?)
    }
}
