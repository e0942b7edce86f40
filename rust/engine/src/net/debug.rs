//! `debug_info`: logs the mean magnitude of what each layer gives.

use std::sync::atomic::Ordering;

use super::{Net, NetLayer};
use crate::{Result, Storage, six_digits};

fn log_mean(pass: &str, layer: &NetLayer, what: std::fmt::Arguments<'_>, storage: &Storage) -> Result<()> {
    let mean = storage.sum_of(f64::abs)? / storage.len().max(1) as f64;
    log::info!("    [{pass}] Layer {}, {what}: {}", layer.name(), six_digits(mean as f32));
    Ok(())
}

impl Net {
    /// Whether passes log every layer's results, in Caffe's words. They are not fused then.
    pub fn set_debug_info(&self, enabled: bool) {
        self.0.debug_info.store(enabled, Ordering::Relaxed);
    }

    pub fn debug_info(&self) -> bool {
        self.0.debug_info.load(Ordering::Relaxed)
    }

    pub(super) fn log_forward(&self, layer: &NetLayer) -> Result<()> {
        for top in layer.tops.iter().map(|&top| &self.blobs()[top]) {
            log_mean("Forward", layer, format_args!("top blob {} data", top.name), &top.blob.data())?;
        }
        for (position, param) in layer.params().iter().enumerate() {
            let shared_name =
                layer.definition.param.get(position).map(|spec| spec.name()).filter(|name| !name.is_empty());
            let name = shared_name.map_or_else(|| position.to_string(), str::to_owned);
            log_mean("Forward", layer, format_args!("param blob {name} data"), &param.data())?;
        }
        Ok(())
    }

    pub(super) fn log_backward(&self, layer: &NetLayer) -> Result<()> {
        for (&bottom, _) in layer.bottoms.iter().zip(&layer.io.bottom_needs_diff).filter(|(_, needed)| **needed) {
            let bottom = &self.blobs()[bottom];
            log_mean("Backward", layer, format_args!("bottom blob {} diff", bottom.name), &bottom.blob.diff())?;
        }
        for (position, param) in layer.params().iter().enumerate().filter(|(at, _)| layer.param_needs_diff(*at)) {
            log_mean("Backward", layer, format_args!("param blob {position} diff"), &param.diff())?;
        }
        Ok(())
    }

    pub(super) fn log_norms(&self) -> Result<()> {
        let norms = |diff: bool| {
            let sum = |term: fn(f64) -> f64| {
                self.params().iter().map(|param| param.blob.part(diff).sum_of(term)).sum::<Result<f64>>()
            };
            Result::<_>::Ok([sum(f64::abs)?, sum(|value| value.powi(2))?.sqrt()].map(|norm| six_digits(norm as f32)))
        };
        let ([data_l1, data_l2], [diff_l1, diff_l2]) = (norms(false)?, norms(true)?);
        log::info!(
            "    [Backward] All net params (data, diff): L1 norm = ({data_l1}, {diff_l1}); \
             L2 norm = ({data_l2}, {diff_l2})"
        );
        Ok(())
    }
}
