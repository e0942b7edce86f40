//! The boxes of a drawing: each is a layer, with the activations and normalisations that follow it.

use std::collections::HashMap;

use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Net, NetLayer};
use ferrocaffe_proto::schema::{LayerParameter, NetParameter};
use ferrocaffe_proto::text;
use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use crate::markup::printable;
use crate::units::grouped;
use crate::{defined_layers, settings};

/// Longer texts lose their middle.
const MAX_CELLS: usize = 44;

/// The types that can join the box of the layer whose only reader they are.
const FOLLOWERS: &[&str] =
    &["BatchNorm", "Bias", "Clip", "Dropout", "ELU", "PReLU", "ReLU", "ReLU6", "Scale", "Sigmoid", "Swish", "TanH"];

/// It decides a box's colour.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Data,
    Convolution,
    Product,
    Pooling,
    Movement,
    Outcome,
    Arithmetic,
}

impl Family {
    fn of(layer: &LayerParameter) -> Family {
        match layer.r#type() {
            _ if layer.bottom.is_empty() => Family::Data,
            kind if kind.contains("onvolution") => Family::Convolution,
            "InnerProduct" | "Embed" | "LSTM" | "RNN" => Family::Product,
            "Pooling" | "SPP" | "ROIPooling" | "Upsample" | "Interp" => Family::Pooling,
            "Concat" | "Crop" | "Flatten" | "Permute" | "Reshape" | "ShuffleChannel" | "Slice" | "Split" | "Tile" => {
                Family::Movement
            }
            "Softmax" | "Accuracy" | "ArgMax" | "DetectionOutput" => Family::Outcome,
            kind if kind.ends_with("Loss") => Family::Outcome,
            _ => Family::Arithmetic,
        }
    }
}

pub struct LayerBox {
    pub family: Family,
    pub name: String,
    pub kind: String,
    pub followers: String,
    /// Its tops' shapes; names too, where they differ from the layer's.
    pub tops: Vec<String>,
    /// The lines that show under the pointer.
    pub details: Vec<String>,
    /// The boxes that it reads, each once.
    pub sources: Vec<usize>,
}

/// `net` gives the shapes. A bottom that no layer makes has no arrow.
pub fn boxes(definition: &NetParameter, net: Option<&Net>) -> Vec<LayerBox> {
    let layers = &definition.layer;
    let mut makers: HashMap<&str, usize> = HashMap::new();
    let (mut sources, mut readers) = (Vec::new(), vec![0; layers.len()]);
    for (index, layer) in layers.iter().enumerate() {
        let read: Vec<usize> = layer.bottom.iter().filter_map(|bottom| makers.get(bottom.as_str()).copied()).collect();
        read.iter().for_each(|&maker| readers[maker] += 1);
        sources.push(read);
        makers.extend(layer.top.iter().map(|top| (top.as_str(), index)));
    }

    let built = net.map(|net| defined_layers(definition, net)).unwrap_or_default();
    let (mut boxes, mut homes) = (Vec::<LayerBox>::new(), Vec::<usize>::new());
    for (index, layer) in layers.iter().enumerate() {
        let built = built.get(index).copied();
        let leader = sources[index].first().copied().filter(|&maker| {
            let is_plain = layer.bottom.len() == 1 && layer.top.len() == 1 && FOLLOWERS.contains(&layer.r#type());
            is_plain && readers[maker] == 1 && layers[maker].top.len() == 1 && !layers[maker].bottom.is_empty()
        });
        if let Some(maker) = leader {
            let home = &mut boxes[homes[maker]];
            home.followers = shortened(format!("{} + {}", home.followers, layer.r#type()).trim_start());
            home.details.extend([String::new()].into_iter().chain(details(layer, built)));
            homes.push(homes[maker]);
            continue;
        }
        let read = sources[index].iter().map(|&maker| homes[maker]).sorted_unstable().dedup().collect();
        let axes = built.and_then(|built| Some(built.io.tops.first()?.shape().len()));
        homes.push(boxes.len());
        boxes.push(LayerBox {
            family: Family::of(layer),
            name: shortened(layer.name()),
            kind: shortened(&settings::described(layer, axes)),
            followers: String::new(),
            tops: tops(layer, built),
            details: details(layer, built),
            sources: read,
        });
    }
    boxes
}

fn tops(layer: &LayerParameter, built: Option<&NetLayer>) -> Vec<String> {
    const MAX_LINES: usize = 4;
    let is_named = layer.top.len() > 1 || (layer.bottom.is_empty() && layer.top.iter().any(|top| top != layer.name()));
    let line = |(index, name): (usize, &String)| {
        let shape =
            built.and_then(|built| built.io.tops.get(index)).map(|top| describe(&top.shape()).replace('x', "×"));
        let words: Vec<String> = is_named.then(|| name.clone()).into_iter().chain(shape).collect();
        (!words.is_empty()).then(|| shortened(&words.join(" ")))
    };
    let mut lines: Vec<String> = layer.top.iter().enumerate().filter_map(line).collect();
    if lines.len() > MAX_LINES {
        lines.splice(MAX_LINES - 1.., [format!("and {} more", layer.top.len() + 1 - MAX_LINES)]);
    }
    lines
}

/// The definition without what only training needs, and the number of parameters.
fn details(layer: &LayerParameter, built: Option<&NetLayer>) -> Vec<String> {
    let mut brief =
        LayerParameter { name: None, r#type: None, phase: None, blobs: Vec::new(), param: Vec::new(), ..layer.clone() };
    brief.convolution_param.iter_mut().for_each(|param| (param.weight_filler, param.bias_filler) = (None, None));
    brief.inner_product_param.iter_mut().for_each(|param| (param.weight_filler, param.bias_filler) = (None, None));
    let parameters: usize = built.iter().flat_map(|built| built.params()).map(|param| param.count()).sum();
    let mut lines = vec![format!("{} ({})", layer.name(), layer.r#type())];
    lines.extend((parameters > 0).then(|| format!("{} parameters", grouped(parameters as u64))));
    lines.extend(text::print(&brief).lines().map(String::from));
    lines
}

pub fn shortened(text: &str) -> String {
    let text = printable(text);
    if text.width() <= MAX_CELLS {
        return text;
    }
    let characters: Vec<char> = text.chars().collect();
    let end = characters.len() * (MAX_CELLS / 2 - 1) / text.width();
    characters[..end].iter().chain(&['…']).chain(&characters[characters.len() - end..]).collect()
}
