//! Passes that go layer by layer: for a caller's hook around each layer, or for `debug_info`.

use std::ops::Range;
use std::sync::Arc;

use super::{Net, Update};
use crate::Result;

/// When a [`LayerHook`] is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookPoint {
    BeforeForward,
    AfterForward,
    BeforeBackward,
    AfterBackward,
}

/// It gets a layer's index, and may use the net. Its error ends the pass.
pub type LayerHook = Arc<dyn Fn(HookPoint, usize) -> Result<()> + Send + Sync>;

impl Net {
    /// Calls the hook around each layer of every pass, a solver's too, as Caffe's `Net::Callback`. Layers are not
    /// fused then.
    pub fn set_layer_hook(&self, hook: LayerHook) {
        *self.0.hook.lock() = Some(hook);
    }

    pub(crate) fn runs_by_layer(&self) -> bool {
        self.debug_info() || self.0.hook.lock().is_some()
    }

    pub(super) fn run_by_layer(
        &self,
        forward: Range<usize>,
        backward: Range<usize>,
        update: Update<'_>,
    ) -> Result<f32> {
        let (hook, logs) = (self.0.hook.lock().clone(), self.debug_info());
        let call = |point, index| hook.as_ref().map_or(Ok(()), |hook| hook(point, index));
        let mut loss = 0.0;
        for index in forward {
            call(HookPoint::BeforeForward, index)?;
            loss += self.run_fused(index..index + 1, 0..0, Update::None)?;
            if logs {
                self.log_forward(&self.layers()[index])?;
            }
            call(HookPoint::AfterForward, index)?;
        }
        for index in backward.clone().rev() {
            call(HookPoint::BeforeBackward, index)?;
            if self.layers()[index].needs_backward {
                self.run_fused(0..0, index..index + 1, Update::None)?;
                if logs {
                    self.log_backward(&self.layers()[index])?;
                }
            }
            call(HookPoint::AfterBackward, index)?;
        }
        if logs && !backward.is_empty() && backward == self.all_layers() {
            self.log_norms()?;
        }
        self.run_fused(0..0, 0..0, update).map(|_| loss)
    }
}
