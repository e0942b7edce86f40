//! One layer, run on the caller's blobs, as Caffe's `Layer::Forward(bottom, top)` does.

use std::borrow::Borrow;
use std::ops::Range;

use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Blob, Net, NetOptions, Result, ensure};
use ferrocaffe_proto::schema::{BlobShape, InputParameter, LayerParameter, NetParameter, NetState};

/// Caffe's `Layer::SetUp` for a layer that belongs to no net: it makes one, in which the layer is the last.
///
/// The tops get their shapes, and those that count towards the loss their weights as diffs.
pub fn set_up_alone<B: Borrow<Blob>>(layer: LayerParameter, bottoms: &[B], tops: &[B], shard: Shard) -> Result<Net> {
    let net = shard.net(&net_around(layer, bottoms, tops)?, NetOptions::default())?;
    let index = net.layers().len() - 1;
    LayerCall::new(&net, index, bottoms, tops)?.reshape()?;
    let weighted = tops.iter().zip(&net.layers()[index].loss_weights).filter(|(_, weight)| **weight != 0.0);
    for (top, &weight) in weighted {
        top.borrow().diff().fill(weight)?;
    }
    Ok(net)
}

fn net_around<B: Borrow<Blob>>(mut layer: LayerParameter, bottoms: &[B], tops: &[B]) -> Result<NetParameter> {
    let mut shapes = Vec::new();
    for (index, bottom) in bottoms.iter().map(Borrow::<Blob>::borrow).enumerate() {
        let shape = bottom.shape();
        ensure!(bottom.has_shape(&shape), Shape, "bottom {index} of layer '{}' has no shape yet", layer.name());
        shapes.push(BlobShape { dim: shape.iter().map(|&length| length as i64).collect() });
    }
    let is_in_place =
        |index: usize| bottoms.get(index).is_some_and(|bottom| bottom.borrow().is_same(tops[index].borrow()));
    let top_name = |index| if is_in_place(index) { format!("bottom {index}") } else { format!("top {index}") };
    layer.bottom = (0..bottoms.len()).map(|index| format!("bottom {index}")).collect();
    layer.top = (0..tops.len()).map(top_name).collect();
    // Only a net reads these.
    (layer.include, layer.exclude, layer.propagate_down) = Default::default();
    let input = (!bottoms.is_empty()).then(|| LayerParameter {
        name: Some(format!("the bottoms of {}", layer.name())),
        r#type: Some("Input".to_owned()),
        top: layer.bottom.clone(),
        input_param: Some(InputParameter { shape: shapes }),
        ..LayerParameter::default()
    });
    Ok(NetParameter {
        state: Some(NetState { phase: Some(layer.phase().into()), ..NetState::default() }),
        force_backward: Some(true),
        layer: input.into_iter().chain([layer]).collect(),
        ..NetParameter::default()
    })
}

/// A layer with its bottoms and tops. Where those are not the net's own blobs, the net's keep their contents.
pub struct LayerCall<'a> {
    net: &'a Net,
    layers: Range<usize>,
    bottoms: Vec<StandIn<'a>>,
    tops: Vec<StandIn<'a>>,
}

impl<'a> LayerCall<'a> {
    pub fn new<B: Borrow<Blob>>(net: &'a Net, index: usize, bottoms: &'a [B], tops: &'a [B]) -> Result<Self> {
        let layer = net.layer_at(index)?;
        let bottoms = stand_ins(layer.name(), "bottom", &layer.io.bottoms, bottoms)?;
        let tops = stand_ins(layer.name(), "top", &layer.io.tops, tops)?;
        Ok(Self { net, layers: index..index + 1, bottoms, tops })
    }

    pub fn reshape(&self) -> Result<()> {
        self.on_given_bottoms(|| {
            self.net.reshape_range(self.layers.clone())?;
            self.tops.iter().try_for_each(|top| top.given.reshape(&top.own.shape()))
        })
    }

    /// Returns the layer's loss.
    pub fn forward(&self) -> Result<f32> {
        self.on_given_bottoms(|| {
            let loss = self.net.forward_range(self.layers.clone())?;
            self.tops.iter().try_for_each(|top| top.given.copy_from(top.own, false, true)).map(|()| loss)
        })
    }

    pub fn backward(&self) -> Result<()> {
        self.on_given_bottoms(|| {
            self.tops.iter().try_for_each(|top| copy_whole(top.own, top.given))?;
            self.net.backward_range(self.layers.clone())?;
            self.bottoms.iter().try_for_each(|bottom| bottom.given.copy_from(bottom.own, true, false))
        })
    }

    /// Copies the given bottoms into the layer's own, runs `work`, and restores every blob that has a stand-in.
    fn on_given_bottoms<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let replaced = || self.bottoms.iter().chain(&self.tops);
        self.net.exclusively(|| {
            let saved = replaced().map(|blob| set_aside(blob.own)).collect::<Result<Vec<_>>>()?;
            let outcome =
                self.bottoms.iter().try_for_each(|blob| copy_whole(blob.own, blob.given)).and_then(|()| work());
            replaced().zip(&saved).try_for_each(|(blob, saved)| share_whole(blob.own, saved))?;
            outcome
        })
    }
}

/// A blob of the layer, and another that the caller gave in its place.
struct StandIn<'a> {
    own: &'a Blob,
    given: &'a Blob,
}

fn stand_ins<'a>(name: &str, kind: &str, own: &'a [Blob], given: &'a [impl Borrow<Blob>]) -> Result<Vec<StandIn<'a>>> {
    let (needed, count) = (own.len(), given.len());
    ensure!(needed == count, InvalidArgument, "layer '{name}' has {needed} {kind} blobs, but {count} were given");
    Ok(own
        .iter()
        .zip(given.iter().map(Borrow::borrow))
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
