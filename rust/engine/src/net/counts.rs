//! How many labels stand behind the values of an Accuracy layer.

use super::Net;
use crate::Result;
use crate::layers::accuracy::WEIGHTS_IN_MEAN;
use crate::runtime::Hidden;

impl Net {
    /// The weight that each value of a blob has, after the latest pass, in a mean over passes. `None` if all are 1.
    pub(crate) fn weights_in_mean(&self, blob: usize) -> Result<Option<Vec<f32>>> {
        let mut accuracies = self.layers().iter().enumerate().filter(|(_, layer)| layer.type_name() == "Accuracy");
        let key = accuracies.find_map(|(index, layer)| {
            Some(Hidden::OfLayer(index, WEIGHTS_IN_MEAN[layer.tops.iter().position(|&top| top == blob)?]))
        });
        let Some(key) = key else { return Ok(None) };
        let weights = self.0.runner.with(|runner| {
            let id = runner.table.hidden(key);
            Ok(runner.table.blob(id).data())
        })?;
        Ok(Some(weights.to_vec()?).filter(|weights| !weights.is_empty()))
    }
}
