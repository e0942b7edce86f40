//! What a definition says about the sizes of its inputs.

use std::fmt;

use ferrocaffe_proto::schema::{BlobShape, LayerParameter};

use crate::definition::is_input;

/// An input of a [`super::Model`].
#[derive(Clone, Debug)]
pub struct ModelInput {
    pub name: String,
    /// `None` where the definition has a placeholder. An input without a shape has one such axis.
    pub sizes: Vec<Option<usize>>,
}

impl ModelInput {
    pub(crate) fn all_of(layers: &[LayerParameter]) -> Vec<Self> {
        let mut stated = Vec::new();
        for layer in layers.iter().filter(|layer| is_input(layer)) {
            let shapes = layer.input_param.as_ref().map_or(&[][..], |param| &param.shape);
            let shape_of = |top| shapes.get(top).or(shapes.first()).map_or(&[0][..], |shape: &BlobShape| &shape.dim);
            stated.extend(layer.top.iter().enumerate().map(|(top, name)| (name, shape_of(top))));
        }
        let is_alone = stated.len() == 1;
        let input = |(name, shape): (&String, &[i64])| {
            let sizes = match *shape {
                [batch, 1, 1, 1] => vec![batch, 0, 0, 0],
                [batch, 3, 1, 1] => vec![batch, 3, 0, 0],
                // Beside other inputs, a single number is a label or a flag.
                [] if is_alone => vec![0],
                _ if is_alone && shape.iter().all(|&size| size == 1) => vec![0; shape.len()],
                _ => shape.to_vec(),
            };
            let sizes = sizes.into_iter().map(|size| usize::try_from(size).ok().filter(|&size| size > 0));
            Self { name: name.clone(), sizes: sizes.collect() }
        };
        stated.into_iter().map(input).collect()
    }

    /// Whether the definition leaves a size to the caller.
    pub fn is_open(&self) -> bool {
        self.sizes.contains(&None)
    }
}

/// The shape for a message: `1x3x?x?`.
impl fmt::Display for ModelInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |size: &Option<usize>| size.map_or("?".to_owned(), |size| size.to_string());
        f.write_str(&self.sizes.iter().map(size).collect::<Vec<_>>().join("x"))
    }
}
