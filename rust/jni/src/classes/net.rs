//! `NativeNet`.

use std::path::Path;
use std::sync::Arc;

use ferrocaffe_engine::{Blob, Net, NetLayer, Result};
use ferrocaffe_proto::headroom;

use super::engine::encode;
use crate::options::device_code;

/// A list for Java, of names or handles.
fn list<T, U>(items: impl Iterator<Item = T> + Clone, make: impl Fn(T) -> U) -> Result<Vec<U>> {
    let count = items.clone().count();
    let _room = headroom::claim(count * 256, count)?;
    Ok(items.map(make).collect())
}

pub(super) fn handles<'a>(blobs: impl Iterator<Item = &'a Blob> + Clone) -> Result<Vec<Arc<Blob>>> {
    list(blobs, |blob| Arc::new(blob.clone()))
}

natives! {
    "NativeNet":

    fn forward(net: Arc<Net>) -> f32 {
        net.forward()
    }

    fn backward(net: Arc<Net>) {
        net.backward()
    }

    fn forwardBackward(net: Arc<Net>) -> f32 {
        net.forward_backward()
    }

    fn feedAndRun(net: Arc<Net>, inputs: Vec<Arc<Blob>>, backward: bool) -> f32 {
        let inputs: Vec<Blob> = inputs.into_iter().map(Arc::unwrap_or_clone).collect();
        net.exclusively(|| {
            net.feed(&inputs)?;
            if backward { net.forward_backward() } else { net.forward() }
        })
    }

    fn forwardRange(net: Arc<Net>, first: usize, last: usize) -> f32 {
        net.layer_at(last)?;
        net.forward_range(first..last + 1)
    }

    fn backwardRange(net: Arc<Net>, last: usize, first: usize) {
        net.layer_at(last)?;
        net.backward_range(first..last + 1)
    }

    fn reshape(net: Arc<Net>) {
        net.reshape()
    }

    fn clearParamDiffs(net: Arc<Net>) {
        net.clear_param_diffs()
    }

    fn update(net: Arc<Net>) {
        net.update()
    }

    fn loadWeights(net: Arc<Net>, path: String) {
        net.load_weights(Path::new(&path)).map(drop)
    }

    fn loadWeightsFrom(net: Arc<Net>, caffemodel: Vec<u8>) {
        net.load_weights_from(&caffemodel, "the weights in memory").map(drop)
    }

    fn shareWeightsWith(net: Arc<Net>, other: Arc<Net>) {
        net.share_weights_with(&other)
    }

    fn toProto(net: Arc<Net>, with_diff: bool) -> Vec<u8> {
        encode(&net.to_proto(with_diff)?)
    }

    fn save(net: Arc<Net>, path: String) {
        net.save(Path::new(&path))
    }

    fn name(net: Arc<Net>) -> String {
        Ok(net.name().to_owned())
    }

    fn phase(net: Arc<Net>) -> i32 {
        Ok(net.phase().into())
    }

    fn device(net: Arc<Net>) -> i32 {
        net.device().map(device_code)
    }

    fn precision(net: Arc<Net>) -> String {
        Ok(net.precision()?.to_string().to_uppercase())
    }

    fn inputIndices(net: Arc<Net>) -> Vec<usize> {
        Ok(net.input_indices().to_vec())
    }

    fn outputIndices(net: Arc<Net>) -> Vec<usize> {
        Ok(net.output_indices().to_vec())
    }

    fn layerCount(net: Arc<Net>) -> usize {
        Ok(net.layers().len())
    }

    fn layerNames(net: Arc<Net>) -> Vec<String> {
        list(net.layers().iter(), |layer| layer.name().to_owned())
    }

    fn layerType(net: Arc<Net>, index: usize) -> String {
        Ok(net.layer_at(index)?.type_name().to_owned())
    }

    fn layerDefinition(net: Arc<Net>, index: usize) -> Vec<u8> {
        encode(&*net.layer_at(index)?.definition)
    }

    fn fetchBlobNames(net: Arc<Net>) -> Vec<String> {
        list(net.blobs().iter(), |named| named.name.clone())
    }

    fn fetchBlobs(net: Arc<Net>) -> Vec<Arc<Blob>> {
        handles(net.blobs().iter().map(|named| &named.blob))
    }

    fn fetchParams(net: Arc<Net>) -> Vec<Arc<Blob>> {
        handles(net.layers().iter().flat_map(NetLayer::params))
    }

    fn paramRange(net: Arc<Net>, index: usize) -> Vec<usize> {
        let count = net.layer_at(index)?.params().len();
        let start: usize = net.layers()[..index].iter().map(|layer| layer.params().len()).sum();
        Ok(vec![start, start + count])
    }
}
