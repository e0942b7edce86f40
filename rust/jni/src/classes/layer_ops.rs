//! `LayerOps`: one layer of a net, alone.

use std::sync::Arc;

use ferrocaffe::LayerCall;
use ferrocaffe_engine::layers::MemoryData;
use ferrocaffe_engine::{Blob, Net, Result};

use crate::convert::Stateless;

/// A pass locks its net and then the layer, so this does too.
fn with_memory_data<T>(net: &Net, index: usize, work: impl FnOnce(&mut MemoryData) -> Result<T>) -> Result<T> {
    net.exclusively(|| net.layer_at(index)?.with_host_layer(work))
}

natives! {
    "LayerOps":

    fn bottomIndices(_this: Stateless, net: Arc<Net>, index: usize) -> Vec<usize> {
        Ok(net.layer_at(index)?.bottoms.clone())
    }

    fn topIndices(_this: Stateless, net: Arc<Net>, index: usize) -> Vec<usize> {
        Ok(net.layer_at(index)?.tops.clone())
    }

    fn bottomNeedsDiff(_this: Stateless, net: Arc<Net>, index: usize, bottom: usize) -> bool {
        Ok(net.layer_at(index)?.io.bottom_needs_diff.get(bottom) == Some(&true))
    }

    fn paramNeedsDiff(_this: Stateless, net: Arc<Net>, index: usize, param: usize) -> bool {
        Ok(net.layer_at(index)?.param_needs_diff(param))
    }

    fn setParamNeedsDiff(_this: Stateless, net: Arc<Net>, index: usize, param: usize, needed: bool) {
        net.set_param_needs_diff(index, param, needed)
    }

    fn lossWeight(_this: Stateless, net: Arc<Net>, index: usize, top: usize) -> f32 {
        Ok(net.layer_at(index)?.loss_weights.get(top).copied().unwrap_or(0.0))
    }

    fn reshape(_this: Stateless, net: Arc<Net>, index: usize, bottoms: Vec<Arc<Blob>>, tops: Vec<Arc<Blob>>) {
        LayerCall::new(&net, index, &bottoms, &tops)?.reshape()
    }

    fn forward(_this: Stateless, net: Arc<Net>, index: usize, bottoms: Vec<Arc<Blob>>, tops: Vec<Arc<Blob>>) -> f32 {
        LayerCall::new(&net, index, &bottoms, &tops)?.forward()
    }

    fn backward(_this: Stateless, net: Arc<Net>, index: usize, bottoms: Vec<Arc<Blob>>, tops: Vec<Arc<Blob>>) {
        LayerCall::new(&net, index, &bottoms, &tops)?.backward()
    }

    fn batchShape(_this: Stateless, net: Arc<Net>, index: usize) -> Vec<usize> {
        with_memory_data(&net, index, |layer| Ok([layer.batch_size()].into_iter().chain(layer.sample_shape()).collect()))
    }

    fn setBatchSize(_this: Stateless, net: Arc<Net>, index: usize, batch_size: usize) {
        with_memory_data(&net, index, |layer| layer.set_batch_size(batch_size))
    }

    fn nextSample(_this: Stateless, net: Arc<Net>, index: usize) -> usize {
        with_memory_data(&net, index, |layer| Ok(layer.position()))
    }

    fn reset(_this: Stateless, net: Arc<Net>, index: usize, data: Arc<Blob>, labels: Arc<Blob>, count: usize) {
        with_memory_data(&net, index, |layer| layer.reset_shared(&data, &labels, count))
    }
}
