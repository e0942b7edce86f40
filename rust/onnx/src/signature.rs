//! The shapes of the model's inputs and outputs. A free batch has one name in all of them.

use crate::graph::Names;
use crate::schema::{Dimension, ValueInfo};
use crate::sizes::{Kind, Size, Sizes};

pub struct Signature<'a> {
    sizes: &'a Sizes,
    names: Names,
    named: Vec<(Size, String)>,
}

impl<'a> Signature<'a> {
    pub fn new(sizes: &'a Sizes) -> Self {
        Self { sizes, names: Names::default(), named: Vec::new() }
    }

    pub fn input(&mut self, name: String, blob: usize) -> ValueInfo {
        self.value(name, blob, ["batch", "channels", "height", "width"])
    }

    pub fn output(&mut self, name: String, blob: usize) -> ValueInfo {
        let nouns = match self.sizes.of(blob).len() {
            4 => ["output_items", "output_channels", "output_height", "output_width"],
            _ => ["output_size"; 4],
        };
        self.value(name, blob, nouns)
    }

    fn value(&mut self, name: String, blob: usize, nouns: [&str; 4]) -> ValueInfo {
        let dims =
            self.sizes.of(blob).into_iter().enumerate().map(|(axis, size)| self.dimension(size, nouns[axis.min(3)]));
        ValueInfo::floats(name, Some(dims.collect()))
    }

    fn dimension(&mut self, size: Size, noun: &str) -> Dimension {
        if let Some(fixed) = size.fixed() {
            return Dimension { dim_value: Some(fixed as i64), dim_param: None };
        }
        let kinds: Vec<Kind> = self.sizes.causes(&size).iter().map(|&cause| self.sizes.freedoms[cause].kind).collect();
        let noun = if kinds.contains(&Kind::Computed) { "output_count" } else { noun };
        let known = self.named.iter().find(|(known, _)| *known == size).map(|(_, name)| name.clone());
        let name = known.unwrap_or_else(|| self.names.fresh(noun));
        // Sizes of images that agree in a few probes may still be rounded apart elsewhere.
        if !kinds.contains(&Kind::Image) {
            self.named.push((size, name.clone()));
        }
        Dimension { dim_value: None, dim_param: Some(name) }
    }
}

pub fn describe(value: &ValueInfo) -> (&str, String) {
    let dims = value.value_type.tensor_type.shape.iter().flat_map(|shape| &shape.dim);
    let sizes: Vec<String> =
        dims.map(|dim| dim.dim_param.clone().unwrap_or_else(|| dim.dim_value().to_string())).collect();
    (&value.name, if sizes.is_empty() { "scalar".to_owned() } else { sizes.join(" x ") })
}
