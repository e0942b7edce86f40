//! Which layers of a net run in int8, and how their inputs are quantised.

use std::sync::Arc;

use super::{Net, NetLayer};
use crate::ir::{Calibration, Quantization};
use crate::{Phase, Result};

impl NetLayer {
    /// If it can run in int8: the axis of its first parameter along which the output channels lie.
    pub fn int8_axis(&self) -> Option<usize> {
        let (definition, weights) = (&self.definition, self.params().first().filter(|_| !self.is_on_host())?.shape());
        let groups = definition.convolution_param.as_ref().map_or(1, |param| param.group());
        match (self.type_name(), weights.len()) {
            ("InnerProduct", 2) => Some(definition.inner_product_param.as_ref()?.transpose().into()),
            ("Convolution" | "ConvolutionDepthwise" | "DepthwiseConvolution", 4) => Some(0),
            ("Deconvolution", 4) if groups == 1 => Some(1),
            _ => None,
        }
    }
}

impl Net {
    /// It comes with quantised weights, and is otherwise empty.
    pub fn calibration(&self) -> Arc<Calibration> {
        self.0.calibration.lock().clone()
    }

    /// Gives some layers the quantisation of their input, or takes it away. A net in the TRAIN phase has none, since
    /// its weights move on.
    pub fn calibrate<'a>(&self, layers: impl IntoIterator<Item = (&'a str, Option<Quantization>)>) -> Result<()> {
        let suits = |name| self.layers().iter().any(|layer| layer.name() == name && layer.int8_axis().is_some());
        self.exclusively(|| {
            let mut calibration = Calibration::clone(&self.calibration());
            for (name, quantization) in layers {
                match quantization.filter(|_| self.phase() == Phase::Test && suits(name)) {
                    Some(quantization) => calibration.insert(name.to_owned(), quantization),
                    None => calibration.remove(name),
                };
            }
            if calibration == *self.calibration() {
                return Ok(());
            }
            self.0.runner.with(|runner| {
                runner.set_calibration(calibration);
                *self.0.calibration.lock() = runner.table.calibration.clone();
                Ok(())
            })
        })
    }
}
