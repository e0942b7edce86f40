//! The report of a quantisation, as text.

use ferrocaffe::quantize::{LayerError, Report};

use crate::markup::printable;
use crate::table::aligned;
use crate::units::{bytes, grouped};

pub fn text(report: &Report) -> String {
    let percent = |share: f64| format!("{:.2}%", 100.0 * share);
    let row = |layer: &LayerError| {
        let precision = if layer.int8 { "int8" } else { "fp32" };
        vec![printable(&layer.name), printable(&layer.type_name), percent(layer.error), precision.to_owned()]
    };
    let heading = ["Layer", "Type", "Error", "Precision"].map(String::from).to_vec();
    let layers = Vec::from_iter([heading].into_iter().chain(report.layers.iter().map(row)));
    let in_int8 = report.layers.iter().filter(|layer| layer.int8).count();
    let totals = [
        ("Images", Some(grouped(report.images as u64))),
        ("Layers in int8", Some(format!("{in_int8} of {}", report.layers.len()))),
        ("Agreement with fp32", report.agreement.map(percent)),
        ("Error of the output", report.output_error.map(percent)),
        ("Size", Some(format!("{} of {}", bytes(report.bytes as u64), bytes(report.f32_bytes as u64)))),
    ];
    let totals = Vec::from_iter(totals.into_iter().filter_map(|(title, value)| Some(vec![title.to_owned(), value?])));
    aligned(&layers, 2..3).concat() + "\n" + &aligned(&totals, 1..2).concat()
}
