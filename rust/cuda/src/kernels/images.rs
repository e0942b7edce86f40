//! The launch that makes a net's input of images' bytes.

use ferrocaffe_engine::Address;
use ferrocaffe_engine::images::Batch;
use ferrocaffe_engine::shape::count;

use super::{File, Launch, Params};

/// Where the operands of `images.cu` are.
#[derive(Clone, Copy, Default)]
pub struct ImageOperands {
    pub output: Address,
    pub items: Address,
    pub means: Address,
    pub scales: Address,
}

/// The launch for so many of a batch's items.
pub fn write_images(batch: &Batch<'_>, items: usize, operands: ImageOperands) -> Launch {
    let values = items * count(&batch.shape[1..]);
    let addresses = [operands.output, operands.items, operands.means, operands.scales];
    let params = addresses.into_iter().fold(Params::default(), Params::address).words([values]);
    let params = batch.shape[1..].iter().copied().fold(params, Params::divisor);
    let params = params.words(batch.mean_strides).words([batch.reverses_channels.into()]);
    Launch::new(File::Images, "write_images", values, params)
}
