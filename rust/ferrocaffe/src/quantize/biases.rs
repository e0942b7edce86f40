//! Bias correction. Rounded weights shift each channel's mean, and a bias can take that back.

use ferrocaffe_engine::{Blob, Net, NetLayer, Result, shape};

/// With fewer values in a channel, their mean error is mostly noise.
const LEAST_VALUES: usize = 16;

/// For a layer's bias, the sum of each channel's errors.
pub(super) struct Shifts {
    layer: usize,
    sums: Vec<f64>,
    count: usize,
}

impl Shifts {
    /// `None` unless the layer ends by adding a bias of its own along axis 1.
    pub fn new(net: &Net, index: usize) -> Option<Self> {
        let layer = &net.layers()[index];
        let ([_, bias], [top]) = (layer.params(), &layer.io.tops[..]) else { return None };
        let (definition, top) = (&layer.definition, top.shape());
        let is_along_channels = match layer.type_name() {
            "Scale" => definition.scale_param.as_ref().is_some_and(|param| param.axis() == 1),
            "InnerProduct" => top.len() == 2,
            _ => layer.int8_axis().is_some() && top.len() == 4,
        };
        let shares_it = |other: &&NetLayer| other.param_indices.contains(&layer.param_indices[1]);
        let suits = is_along_channels
            && top.get(1..2) == Some(&bias.shape())
            && net.layers().iter().filter(shares_it).count() == 1;
        suits.then(|| Self { layer: index, sums: vec![0.0; bias.count()], count: 0 })
    }

    pub fn add(&mut self, shape: &[usize], exact: &[f32], rough: &[f32]) {
        let [outer, channels, inner] = shape::around(shape, 1);
        let planes = exact.chunks(inner.max(1)).zip(rough.chunks(inner.max(1)));
        for ((exact, rough), channel) in planes.zip((0..channels).cycle()) {
            self.sums[channel] += exact.iter().zip(rough).map(|(exact, rough)| f64::from(rough - exact)).sum::<f64>();
        }
        self.count += outer * inner;
    }

    /// Gives a replica a corrected bias of its own.
    pub fn correct(&self, replica: &Net) -> Result<()> {
        if self.count < LEAST_VALUES {
            return Ok(());
        }
        let bias = &replica.layers()[self.layer].params()[1];
        let (corrected, mut values) = (Blob::new(&bias.shape())?, bias.data().to_vec()?);
        values.iter_mut().zip(&self.sums).for_each(|(value, sum)| *value -= (sum / self.count as f64) as f32);
        corrected.data().set(&values)?;
        bias.share_data(&corrected)
    }
}
