//! Embed: looks up a row of its weights for each index, and adds a bias.

use ferrocaffe_proto::schema::EmbedParameter;

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::ir::IndexRange;
use crate::{Result, ensure};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.set_forced_backward(0, false);
    let param = setup.definition.embed_param.clone().unwrap_or_default();
    let (rows, width) = (param.input_dim() as usize, param.num_output() as usize);
    ensure!(rows > 0 && width > 0, Definition, "input_dim {rows} and num_output {width} must both be at least 1");
    setup.add_param(vec![rows, width], param.weight_filler.as_ref());
    if param.bias_term() {
        setup.add_param(vec![width], param.bias_filler.as_ref());
    }
    Logic::lowered(param)
}

impl Layer for EmbedParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (indices, width) = (io.bottom(0), self.num_output() as usize);
        indices.check_indices(IndexRange { noun: "index", limit: self.input_dim() as usize, ignored: None });
        let rows = io.param(0).gather(indices);
        let biased = io.optional_param(1).map_or(rows, |bias| rows + bias.reshape(&[1, width]));
        Ok(vec![biased.reshape(&[indices.shape(), vec![width]].concat())])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(0, "indices")?;
        let indices = io.bottom(0);
        let dy = io.top_diff(0).reshape(&[indices.count(), self.num_output() as usize]);
        io.add_param_diff(0, || dy.scatter(indices, self.input_dim() as usize));
        io.add_param_diff(1, || dy.sum_per_channel());
        Ok(())
    }
}
