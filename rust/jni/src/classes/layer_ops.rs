//! `LayerOps`: one layer, alone.

use std::sync::Arc;

use ferrocaffe::LayerCall;
use ferrocaffe_engine::layers::{MemoryData, registry};
use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Blob, Net, Result, error, layers_in_state};

use super::engine::decode;
use crate::convert::Stateless;

/// A pass locks its net and then the layer, so this does too.
fn with_memory_data<T>(net: &Net, index: usize, work: impl FnOnce(&mut MemoryData) -> Result<T>) -> Result<T> {
    net.exclusively(|| net.layer_at(index)?.with_host_layer(work))
}

natives! {
    "LayerOps":

    fn types(_this: Stateless) -> Vec<String> {
        Ok(registry::type_names())
    }

    fn checkType(_this: Stateless, layer: Vec<u8>) {
        registry::complaint(&decode(&layer)?).map_or(Ok(()), |complaint| Err(error!(Definition, "{complaint}")))
    }

    fn isInState(_this: Stateless, layer: Vec<u8>, state: Vec<u8>) -> bool {
        Ok(!layers_in_state(vec![decode(&layer)?], &decode(&state)?)?.is_empty())
    }

    fn newNetAround(
        _this: Stateless, layer: Vec<u8>, bottoms: Vec<Arc<Blob>>, tops: Vec<Arc<Blob>>, rank: usize, ranks: usize
    ) -> Arc<Net> {
        ferrocaffe::set_up_alone(decode(&layer)?, &bottoms, &tops, Shard::of_rank(rank, ranks)?).map(Arc::new)
    }

    fn needsBackward(_this: Stateless, net: Arc<Net>, index: usize) -> bool {
        Ok(net.layer_at(index)?.needs_backward)
    }

    fn learnableIndices(_this: Stateless, net: Arc<Net>, index: usize) -> Vec<usize> {
        Ok(net.layer_at(index)?.param_indices.clone())
    }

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
