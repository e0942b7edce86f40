//! `LayerOps`: one layer of a net, alone.

use std::sync::Arc;

use ferrocaffe_engine::layers::MemoryData;
use ferrocaffe_engine::{Blob, Net, Result, ensure};

use super::net::layer;
use crate::convert::Stateless;

/// A blob of the layer, and another that the caller gave in its place.
struct StandIn<'a> {
    own: &'a Blob,
    given: &'a Blob,
}

fn stand_ins<'a>(name: &str, kind: &str, own: &'a [Blob], given: &'a [Arc<Blob>]) -> Result<Vec<StandIn<'a>>> {
    let (needed, count) = (own.len(), given.len());
    ensure!(needed == count, InvalidArgument, "layer '{name}' has {needed} {kind} blobs, but {count} were given");
    Ok(own
        .iter()
        .zip(given)
        .filter(|(own, given)| !own.is_same(given))
        .map(|(own, given)| StandIn { own, given })
        .collect())
}

fn copy_whole(to: &Blob, from: &Blob) -> Result<()> {
    to.copy_from(from, false, true)?;
    to.copy_from(from, true, false)
}

fn share_whole(blob: &Blob, owner: &Blob) -> Result<()> {
    blob.reshape(&owner.shape())?;
    blob.share_data(owner)?;
    blob.share_diff(owner)
}

/// Returns a blob's memory and leaves it a copy, so that the blobs which share that memory see nothing of what follows.
fn set_aside(blob: &Blob) -> Result<Blob> {
    let (saved, copy) = (Blob::default(), Blob::default());
    share_whole(&saved, blob)?;
    copy_whole(&copy, blob)?;
    share_whole(blob, &copy).map(|()| saved)
}

/// Runs `work` on the layer's own blobs, and then gives back their contents to those that had a stand-in.
fn with_stand_ins<T>(
    net: &Net,
    index: usize,
    (bottoms, tops): (&[Arc<Blob>], &[Arc<Blob>]),
    work: impl FnOnce(&[StandIn], &[StandIn]) -> Result<T>,
) -> Result<T> {
    let layer = layer(net, index)?;
    let bottoms = stand_ins(layer.name(), "bottom", &layer.io.bottoms, bottoms)?;
    let tops = stand_ins(layer.name(), "top", &layer.io.tops, tops)?;
    net.exclusively(|| {
        let saved = bottoms.iter().chain(&tops).map(|blob| set_aside(blob.own)).collect::<Result<Vec<_>>>()?;
        let outcome =
            bottoms.iter().try_for_each(|blob| copy_whole(blob.own, blob.given)).and_then(|()| work(&bottoms, &tops));
        bottoms.iter().chain(&tops).zip(&saved).try_for_each(|(blob, saved)| share_whole(blob.own, saved))?;
        outcome
    })
}

/// A pass locks its net and then the layer, so this does too.
fn with_memory_data<T>(net: &Net, index: usize, work: impl FnOnce(&mut MemoryData) -> Result<T>) -> Result<T> {
    net.exclusively(|| layer(net, index)?.with_host_layer(work))
}

natives! {
    "LayerOps":

    fn bottomIndices(_this: Stateless, net: Arc<Net>, index: usize) -> Vec<usize> {
        Ok(layer(&net, index)?.bottoms.clone())
    }

    fn topIndices(_this: Stateless, net: Arc<Net>, index: usize) -> Vec<usize> {
        Ok(layer(&net, index)?.tops.clone())
    }

    fn bottomNeedsDiff(_this: Stateless, net: Arc<Net>, index: usize, bottom: usize) -> bool {
        Ok(layer(&net, index)?.io.bottom_needs_diff.get(bottom) == Some(&true))
    }

    fn paramNeedsDiff(_this: Stateless, net: Arc<Net>, index: usize, param: usize) -> bool {
        Ok(layer(&net, index)?.param_needs_diff(param))
    }

    fn setParamNeedsDiff(_this: Stateless, net: Arc<Net>, index: usize, param: usize, needed: bool) {
        net.set_param_needs_diff(index, param, needed)
    }

    fn lossWeight(_this: Stateless, net: Arc<Net>, index: usize, top: usize) -> f32 {
        Ok(layer(&net, index)?.loss_weights.get(top).copied().unwrap_or(0.0))
    }

    fn reshape(_this: Stateless, net: Arc<Net>, index: usize, bottoms: Vec<Arc<Blob>>, tops: Vec<Arc<Blob>>) {
        with_stand_ins(&net, index, (&bottoms, &tops), |_, tops| {
            net.reshape_range(index..index + 1)?;
            tops.iter().try_for_each(|top| top.given.reshape(&top.own.shape()))
        })
    }

    fn forward(_this: Stateless, net: Arc<Net>, index: usize, bottoms: Vec<Arc<Blob>>, tops: Vec<Arc<Blob>>) -> f32 {
        with_stand_ins(&net, index, (&bottoms, &tops), |_, tops| {
            let loss = net.forward_range(index..index + 1)?;
            tops.iter().try_for_each(|top| top.given.copy_from(top.own, false, true)).map(|()| loss)
        })
    }

    fn backward(_this: Stateless, net: Arc<Net>, index: usize, bottoms: Vec<Arc<Blob>>, tops: Vec<Arc<Blob>>) {
        with_stand_ins(&net, index, (&bottoms, &tops), |bottoms, tops| {
            tops.iter().try_for_each(|top| copy_whole(top.own, top.given))?;
            net.backward_range(index..index + 1)?;
            bottoms.iter().try_for_each(|bottom| bottom.given.copy_from(bottom.own, true, false))
        })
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
