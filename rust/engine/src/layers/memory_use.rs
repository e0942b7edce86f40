//! Where a layer's operands are, and what sharing and in-place layers do to them. The net's alias analysis fills it in.

use ferrocaffe_proto::schema::LayerParameter;

use crate::Shape;
use crate::ir::BlobId;
use crate::runtime::Alias;

/// What a layer's tops share with its first bottom, or without one, with its first parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    Data,
    DataAndDiff,
}

impl Sharing {
    /// It follows from the definition alone, so that one can be pruned without being built.
    pub fn of(layer: &LayerParameter) -> Option<Self> {
        let order = layer.permute_param.as_ref().map_or(&[][..], |param| &param.order);
        match layer.r#type() {
            "Split" | "Parameter" => Some(Self::Data),
            "Flatten" | "Reshape" => Some(Self::DataAndDiff),
            "Concat" | "Slice" if layer.bottom.len() == 1 && layer.top.len() == 1 => Some(Self::DataAndDiff),
            "Permute" if order.iter().copied().eq(0..order.len() as u32) => Some(Self::DataAndDiff),
            _ => None,
        }
    }
}

/// The gradient of an alias that was read after an in-place layer had overwritten it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Diversion {
    /// The position of that layer's top.
    pub top: usize,
    /// An index into the net's blobs.
    pub blob: usize,
    pub id: BlobId,
}

/// How one layer uses memory. Its blobs are listed first, and given by position after that.
#[derive(Debug, Default)]
pub(crate) struct MemoryUse {
    pub bottoms: Vec<BlobId>,
    pub tops: Vec<BlobId>,
    pub params: Vec<BlobId>,
    /// Another layer may share a parameter under another shape.
    pub param_shapes: Vec<Shape>,
    pub sharing: Option<Sharing>,
    /// Whether its backward pass reads the values of its bottoms, and of its tops.
    pub reads_bottoms: bool,
    pub reads_tops: bool,
    // The rest follows from the whole net.
    pub aliases: Vec<Alias>,
    /// What its backward pass reads and an in-place layer overwrites, so that it needs a copy.
    pub saved_bottoms: Vec<usize>,
    pub saved_tops: Vec<usize>,
    /// The tops whose gradient a later layer takes.
    pub diverted_tops: Vec<usize>,
    /// The gradients that this layer takes.
    pub diversions: Vec<Diversion>,
}

impl MemoryUse {
    /// Whether lowering the layer touches other blobs than its own.
    pub fn has_more_blobs(&self) -> bool {
        !(self.aliases.is_empty() && self.saved_bottoms.is_empty() && self.saved_tops.is_empty())
    }
}
