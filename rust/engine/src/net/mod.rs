//! Caffe's net: named layers and blobs, with passes that run as compiled plans.

mod aliasing;
mod build;
mod calibration;
mod counts;
mod debug;
mod definition;
mod hooks;
mod lowering;
mod pass;
mod structure;
mod untrained;
mod weights;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use definition::{filter as layers_in_state, needed_for as layers_needed_for, output_names};
use ferrocaffe_proto::schema::{NetParameter, Phase};
pub use hooks::{HookPoint, LayerHook};
use parking_lot::Mutex;
pub(crate) use pass::Update;
use structure::Structure;
pub use structure::{NetBlob, NetLayer};

use crate::exclusive::Exclusive;
use crate::ir::{BlobId, Calibration};
use crate::plan::Plan;
use crate::random::Rng;
use crate::runtime::{Hidden, Placement, Runner, Table};
use crate::shape::describe;
use crate::update_rule::Rule;
use crate::{Backend, Blob, Device, Param, Precision, Result, context, ensure};

/// Where and how a net runs.
#[derive(Clone, Default)]
pub struct NetOptions {
    /// `None` follows the mode of whichever thread runs a pass.
    pub device: Option<Device>,
    /// `None` takes the setting, or else the device's default.
    pub precision: Option<Precision>,
    /// A backend of the caller's, such as the reference. It wins over `device`.
    pub backend: Option<Arc<dyn Backend>>,
}

/// A handle to a net. Clones are the same net; any thread may use them, and passes take turns.
#[derive(Clone)]
pub struct Net(Arc<Inner>);

struct Inner {
    structure: Structure,
    runner: Exclusive<Runner>,
    debug_info: AtomicBool,
    hook: Mutex<Option<LayerHook>>,
    /// The runner's, for those who cannot wait for a pass.
    calibration: Mutex<Arc<Calibration>>,
}

impl Net {
    /// Builds the net in the definition's `state`. A definition in an old format is upgraded, in a copy.
    pub fn new(definition: &NetParameter, options: NetOptions) -> Result<Self> {
        Self::with_structure(options, definition.debug_info(), || build::build(definition))
    }

    /// A further net with the same layers, which shares this one's weights.
    pub fn replica(&self, options: NetOptions) -> Result<Self> {
        let replica = Self::with_structure(options, self.debug_info(), || build::build_like(&self.0.structure))?;
        replica.share_weights_with(self)?;
        Ok(replica)
    }

    fn with_structure(
        options: NetOptions,
        debug_info: bool,
        build: impl FnOnce() -> Result<(Structure, Table)>,
    ) -> Result<Self> {
        let placement = match (options.backend, options.device) {
            (Some(backend), _) => Placement::Fixed(backend),
            (None, Some(device)) => Placement::Fixed(context::backend_or_fallback(device)?),
            (None, None) => Placement::FollowsThread,
        };
        let (structure, table) = build()?;
        let mut runner = Runner::new(table, structure.layers.len(), placement, options.precision)?;
        runner.expects_backward = structure.phase == Phase::Train || structure.force_backward;
        let runner = Exclusive::new("net", runner);
        let (hook, calibration) = Default::default();
        Ok(Self(Arc::new(Inner { structure, runner, debug_info: debug_info.into(), hook, calibration })))
    }

    // Structure.

    pub fn name(&self) -> &str {
        &self.0.structure.name
    }

    pub fn phase(&self) -> Phase {
        self.0.structure.phase
    }

    /// In order, with the inserted Splits.
    pub fn layers(&self) -> &[NetLayer] {
        &self.0.structure.layers
    }

    pub fn layer_at(&self, index: usize) -> Result<&NetLayer> {
        ensure!(index < self.layers().len(), InvalidArgument, "the net has no layer {index}");
        Ok(&self.layers()[index])
    }

    pub fn layer_index(&self, name: &str) -> Option<usize> {
        self.0.structure.layer_indices.get(name).copied()
    }

    pub fn layer(&self, name: &str) -> Option<&NetLayer> {
        self.layer_index(name).map(|index| &self.layers()[index])
    }

    pub fn blobs(&self) -> &[NetBlob] {
        &self.0.structure.blobs
    }

    pub fn blob_index(&self, name: &str) -> Option<usize> {
        self.0.structure.blob_indices.get(name).copied()
    }

    /// Any blob can be read after any pass. One that the plan did not store is recomputed, and stored from then on.
    pub fn blob(&self, name: &str) -> Option<Blob> {
        self.blob_index(name).map(|index| self.blobs()[index].blob.clone())
    }

    /// The tops of the Input layers, as indices into [`Net::blobs`].
    pub fn input_indices(&self) -> &[usize] {
        &self.0.structure.inputs
    }

    /// The blobs that no layer reads, sorted by name, as indices into [`Net::blobs`].
    pub fn output_indices(&self) -> &[usize] {
        &self.0.structure.outputs
    }

    pub fn inputs(&self) -> impl ExactSizeIterator<Item = &NetBlob> {
        self.input_indices().iter().map(|&index| &self.blobs()[index])
    }

    pub fn outputs(&self) -> impl ExactSizeIterator<Item = &NetBlob> {
        self.output_indices().iter().map(|&index| &self.blobs()[index])
    }

    /// The learnable parameters.
    pub fn params(&self) -> &[Param] {
        &self.0.structure.params
    }

    // Device.

    /// The backend that would run a pass started by this thread now.
    pub fn backend(&self) -> Result<Arc<dyn Backend>> {
        self.0.runner.with(|runner| runner.backend())
    }

    pub fn device(&self) -> Result<Device> {
        Ok(self.backend()?.device())
    }

    pub fn precision(&self) -> Result<Precision> {
        self.0.runner.with(|runner| Ok(runner.destination()?.1))
    }

    /// The plan of the latest pass, or of its last part if host layers cut it.
    pub fn latest_plan(&self) -> Result<Option<Arc<Plan>>> {
        self.0.runner.with(|runner| Ok(runner.latest_plan()))
    }

    // Passes.

    /// Keeps other threads from running this net during a series of calls, such as feeding it and running it.
    pub fn exclusively<R>(&self, series: impl FnOnce() -> R) -> R {
        self.0.runner.hold(series)
    }

    /// Copies blobs into the inputs, by position. If any shape differs, nothing is copied.
    pub fn feed(&self, blobs: &[Blob]) -> Result<()> {
        let (given, count) = (blobs.len(), self.inputs().len());
        ensure!(given <= count, InvalidArgument, "{given} blobs were given, but the net has {count} inputs");
        self.exclusively(|| {
            for (NetBlob { name, blob: input, .. }, blob) in self.inputs().zip(blobs) {
                let (given, needed) = (blob.shape(), input.shape());
                ensure!(
                    given == needed,
                    Shape,
                    "input '{name}' has shape {}, but the blob given for it has {}",
                    describe(&needed),
                    describe(&given)
                );
            }
            self.inputs().zip(blobs).try_for_each(|(input, blob)| input.blob.copy_from(blob, false, false))
        })
    }

    /// Says that nobody will read the latest pass's inner blobs, so that its inputs can be overwritten without being
    /// copied first. Reading one that it did not store is then an error.
    pub fn forget_pass(&self) -> Result<()> {
        self.0.runner.with(|runner| {
            runner.table.forget_passes();
            Ok(())
        })
    }

    /// Gives every blob the shape that the inputs now call for. A forward pass does this by itself.
    pub fn reshape(&self) -> Result<()> {
        self.reshape_range(self.all_layers())
    }

    pub fn reshape_range(&self, mut layers: Range<usize>) -> Result<()> {
        self.check_range(&layers)?;
        let net = &self.0.structure;
        self.0.runner.with(|runner| {
            layers.try_for_each(|index| {
                lowering::reshape_layer(net, &mut runner.table, index).map_err(|error| net.layers[index].blame(error))
            })
        })
    }

    /// Returns the weighted sum of the losses.
    pub fn forward(&self) -> Result<f32> {
        self.forward_range(self.all_layers())
    }

    /// Adds to the parameters' diffs; it neither clears them nor changes the weights.
    pub fn backward(&self) -> Result<()> {
        self.backward_range(self.all_layers())
    }

    /// Both passes as one plan.
    pub fn forward_backward(&self) -> Result<f32> {
        self.run(self.all_layers(), self.all_layers(), Update::None)
    }

    /// [`Net::forward_backward`] for a caller that goes on to update the weights.
    pub(crate) fn gradients_for_update(&self) -> Result<f32> {
        self.run(self.all_layers(), self.all_layers(), Update::Follows)
    }

    pub fn forward_range(&self, layers: Range<usize>) -> Result<f32> {
        self.run(layers, 0..0, Update::None)
    }

    /// Runs these layers from the last to the first.
    pub fn backward_range(&self, layers: Range<usize>) -> Result<()> {
        self.run(0..0, layers, Update::None).map(drop)
    }

    /// Caffe's `set_param_propagate_down`.
    pub fn set_param_needs_diff(&self, index: usize, param: usize, needed: bool) -> Result<()> {
        self.check_range(&(index..index + 1))?;
        let layer = &self.layers()[index];
        let name = layer.name();
        let is_host = layer.is_on_host();
        ensure!(param < layer.params().len(), InvalidArgument, "layer '{name}' has no parameter {param}");
        ensure!(!is_host, InvalidArgument, "layer '{name}' computes its own gradients; give it an lr_mult instead");
        self.0.runner.with(|runner| {
            if layer.param_needs_diff(param) != needed {
                layer.param_overrides.lock().insert(param, needed);
                runner.forget_plans();
            }
            Ok(())
        })
    }

    pub fn clear_param_diffs(&self) -> Result<()> {
        self.exclusively(|| self.params().iter().try_for_each(|param| param.blob.diff().fill(0.0)))
    }

    /// Subtracts each parameter's diff from its data.
    pub fn update(&self) -> Result<()> {
        self.run(0..0, 0..0, Update::Fused { rule: &Rule::Subtract, rate: 1.0 }).map(drop)
    }

    pub(crate) fn all_layers(&self) -> Range<usize> {
        0..self.layers().len()
    }

    fn check_range(&self, layers: &Range<usize>) -> Result<()> {
        let count = self.layers().len();
        let valid = layers.start <= layers.end && layers.end <= count;
        ensure!(valid, InvalidArgument, "the layer range {layers:?} does not lie within the net's {count} layers");
        Ok(())
    }

    /// Forward, backward, and an update at some learning rate, fused as far as they can be.
    pub(crate) fn run(&self, forward: Range<usize>, backward: Range<usize>, update: Update<'_>) -> Result<f32> {
        self.check_range(&forward)?;
        self.check_range(&backward)?;
        if self.runs_by_layer() {
            return self.exclusively(|| self.run_by_layer(forward, backward, update));
        }
        self.run_fused(forward, backward, update)
    }

    fn run_fused(&self, forward: Range<usize>, backward: Range<usize>, update: Update<'_>) -> Result<f32> {
        self.0.runner.with(|runner| {
            if let Update::Fused { rate, .. } = update {
                runner.table.set_hidden(Hidden::LearningRate, &[rate])?;
            }
            pass::run(&self.0.structure, runner, forward, backward, update)
        })
    }

    /// Lets plans use a blob of the solver's.
    pub(crate) fn attach(&self, blob: Blob) -> Result<BlobId> {
        self.0.runner.with(|runner| Ok(runner.table.add(blob)))
    }

    /// Makes the random layers independent of the thread that runs them.
    pub(crate) fn own_random_state(&self, rng: Rng) -> Result<()> {
        self.0.runner.with(|runner| {
            runner.rng = Some(rng);
            Ok(())
        })
    }
}
