//! `Quantizations`.

use std::path::Path;
use std::sync::Arc;

use ferrocaffe::Model;
use ferrocaffe::quantize::{self, Data, Settings};
use ferrocaffe::vision::Preprocessor;
use ferrocaffe_inspect::quantization::text;

use super::evaluations::asking;
use super::image_model::Table;
use crate::callback::JavaObject;
use crate::convert::Stateless;

natives! {
    "Quantizations":

    fn quantize(
        _this: Stateless,
        model: Arc<Model>,
        preprocessor: Arc<Preprocessor>,
        data: String,
        file: String,
        images: usize,
        max_error: f64,
        keep: Vec<String>,
        check: JavaObject
    ) -> Table {
        let defaults = Settings::default();
        let images = if images > 0 { images } else { defaults.images };
        let settings = Settings { images, max_error: if max_error >= 0.0 { max_error } else { defaults.max_error }, keep, output: None };
        let (net, mut ask) = (model.net_for_photos(&preprocessor)?, asking(&check));
        let data = Data { path: Path::new(&data), root_folder: "" };
        let report = quantize::quantize(&net, &preprocessor, data, &settings, Path::new(&file), &mut |_| ask(0))?;
        // In the order in which `Quantization` reads them.
        let mut numbers = vec![report.images as f64, report.agreement.unwrap_or(f64::NAN), report.output_error.unwrap_or(f64::NAN)];
        let mut texts = vec![text(&report), report.to_json()?];
        for layer in report.layers {
            numbers.extend([layer.error, f64::from(layer.int8)]);
            texts.push(layer.name);
        }
        Ok((numbers, texts))
    }
}
