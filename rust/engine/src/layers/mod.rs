//! Layer types. A file holds one type's checks and its arithmetic, forward and backward; [`registry`] names them.
//! Those that BVLC Caffe lacks are in [`forks`].
//!
//! A layer's shape rule is its forward arithmetic: reshaping a net lowers each layer and keeps only the shapes.

pub(crate) mod accuracy;
mod activations;
mod arg_max;
mod axes;
pub(crate) mod batch_norm;
mod batch_reindex;
mod bias;
mod concat;
mod contrastive_loss;
mod convolution;
mod crop;
mod dropout;
mod dummy_data;
mod eltwise;
mod embed;
mod euclidean_loss;
mod filter;
pub mod forks;
mod hinge_loss;
mod im2col;
mod infogain_loss;
mod inner_product;
mod input;
mod io;
mod labels;
mod lrn;
mod lstm;
mod lstm_unit;
mod memory_data;
mod memory_use;
mod multinomial_logistic_loss;
mod mvn;
mod neuron;
mod parameter;
mod pooling;
mod prelu;
mod recurrent;
mod reduction;
pub mod registry;
mod relu;
mod reshape;
mod rnn;
mod scale;
mod setup;
mod sigmoid_cross_entropy_loss;
mod silence;
mod slice;
mod softmax;
mod softmax_loss;
mod split;
mod spp;
mod tile;
mod window;

use std::any::Any;
use std::sync::Arc;

pub use batch_norm::uses_global_stats;
pub use io::LayerIo;
pub use memory_data::{LentArray, MemoryData};
pub(crate) use memory_use::{Diversion, MemoryUse, Sharing};
use parking_lot::Mutex;
pub use pooling::Pooling;
pub use setup::Setup;
pub(crate) use setup::{DeclaredParam, Unfilled};
pub use window::Window;

use crate::ir::Var;
use crate::plan::Target;
use crate::{Backend, Blob, Result};

/// What a forward pass gives.
pub type Tops<'g> = Result<Vec<Var<'g>>>;

/// A layer whose work is written in [`crate::ir`], so that it is fused and runs on any backend.
///
/// Both methods run when a plan is made, not on every pass. They must depend on nothing but the layer's definition
/// and the shapes, and fail if the shapes do not suit the layer. One that needs nothing but its settings is
/// implemented on their message.
pub trait Layer: Send + Sync {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g>;

    /// Sets the diffs of the bottoms that need them, and adds to those of the parameters.
    ///
    /// It sees its blobs as `forward` did, whatever has worked in place on them since. What else it needs, `forward`
    /// must [`LayerIo::save`].
    fn backward(&self, _io: &LayerIo<'_, '_>) -> Result<()> {
        Ok(())
    }
}

/// A layer that works on the host, between plans: a data source, or one whose shapes depend on values.
///
/// Those without bottoms run before everything else. Any other cuts the pass in two, and its operands are stored.
pub trait HostLayer: Any + Send {
    /// Shapes the tops. It is called when the net is built or reshaped, and before each `forward`.
    fn reshape(&mut self, io: &HostIo) -> Result<()>;

    /// Tells where the net runs. It is called before each `forward`.
    fn note_backend(&mut self, _backend: &Arc<dyn Backend>) {}

    fn forward(&mut self, io: &HostIo) -> Result<()>;

    /// Sets the diffs of the bottoms that need them, and adds to those of the parameters.
    fn backward(&mut self, _io: &HostIo) -> Result<()> {
        Ok(())
    }
}

/// Another way to run a [`HostLayer`] forward, in which the plan before it does the work and the host only unpacks it.
pub(crate) trait Offload: Send + Sync {
    fn suits(&self, target: &Target) -> bool;

    fn lower<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<Var<'g>>;

    /// Shapes and fills the tops from the result of [`Offload::lower`].
    fn unpack(&self, result: &Blob, io: &HostIo) -> Result<()>;
}

/// The blobs of a [`HostLayer`].
#[derive(Clone, Debug)]
pub struct HostIo {
    pub bottoms: Vec<Blob>,
    pub tops: Vec<Blob>,
    pub params: Vec<Blob>,
    pub bottom_needs_diff: Vec<bool>,
    pub param_needs_diff: Vec<bool>,
}

/// What a layer type's constructor returns.
pub enum Logic {
    Lowered(Box<dyn Layer>),
    Host(Mutex<Box<dyn HostLayer>>),
}

impl Logic {
    pub fn lowered(layer: impl Layer + 'static) -> Result<Self> {
        Ok(Self::Lowered(Box::new(layer)))
    }

    pub fn host(layer: impl HostLayer) -> Result<Self> {
        Ok(Self::Host(Mutex::new(Box::new(layer))))
    }
}
