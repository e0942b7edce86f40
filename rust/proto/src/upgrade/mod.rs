//! Brings old definitions to today's schema, so that the engine knows only one.

mod v0;
mod v1;

use std::collections::HashMap;

use crate::limits::Budget;
use crate::schema::solver_parameter::SolverType;
use crate::schema::{
    BatchNormParameter, BlobShape, InputParameter, LayerParameter, NetParameter, ParamSpec, SolverParameter,
};
use crate::{Error, Result};

/// Upgrades V0 and V1 layers, top-level inputs and old BatchNorm parameters. Returns whether anything changed.
/// After an error `net` is as it was.
pub fn net(net: &mut NetParameter) -> Result<bool> {
    if !net.layers.is_empty() && !net.layer.is_empty() {
        return Err(Error::Format(format!(
            "the net mixes `layer` (\"{}\") and the old `layers` (\"{}\"); write every layer as `layer`",
            net.layer[0].name(),
            net.layers[0].layer.as_ref().map_or(net.layers[0].name(), |v0| v0.name()),
        )));
    }
    Budget::default().add_entries(net.layers.iter().map(v1::param_count).sum()).map_err(Error::Format)?;
    let shapes = input_shapes(net).map_err(Error::Format)?;
    let mut changed = !net.layers.is_empty() || !net.input.is_empty();
    if !net.layers.is_empty() {
        v0::upgrade(&mut net.layers).map_err(Error::Format)?;
        net.layer = std::mem::take(&mut net.layers).into_iter().map(v1::upgrade).collect();
    }
    if !net.input.is_empty() {
        let inputs = std::mem::take(&mut net.input);
        let input_layer = input_layer(inputs, shapes, &net.layer);
        net.layer.splice(..0, input_layer);
        net.input_shape.clear();
        net.input_dim.clear();
    }
    for layer in net.layer.iter_mut().filter(|layer| layer.r#type() == "BatchNorm") {
        changed |= batch_norm_params(layer);
    }
    Ok(changed)
}

impl BatchNormParameter {
    /// Whether the layer is that of NVIDIA's fork, with a scale and a bias after its three statistics.
    pub fn has_scale_and_bias(&self) -> bool {
        self.scale_bias() || self.scale_filler.is_some() || self.bias_filler.is_some()
    }
}

/// Returns whether anything changed.
fn batch_norm_params(layer: &mut LayerParameter) -> bool {
    let (count, is_nvidias) =
        (layer.param.len(), layer.batch_norm_param.as_ref().is_some_and(BatchNormParameter::has_scale_and_bias));
    // In early versions of NVIDIA's fork the scale and the bias came first.
    let learns = |spec: &ParamSpec| spec.lr_mult.is_some_and(|multiplier| multiplier != 0.0);
    let scale_is_first = is_nvidias && (count == 2 || (count <= 5 && layer.param.iter().take(2).any(learns)));
    if scale_is_first {
        layer.param.resize(5, ParamSpec::default());
        layer.param.rotate_left(2);
    }
    // The statistics were once frozen by the definition, with three `param` entries.
    let mut changed = scale_is_first;
    if count == 3 || is_nvidias {
        for spec in layer.param.iter_mut().take(3) {
            changed |= spec.lr_mult.replace(0.0) != Some(0.0);
            changed |= spec.decay_mult.replace(0.0) != Some(0.0);
        }
    }
    changed
}

/// A shape for each top-level `input`, or none at all.
fn input_shapes(net: &NetParameter) -> Result<Vec<BlobShape>, String> {
    let (inputs, shapes, dims) = (net.input.len(), net.input_shape.len(), net.input_dim.len());
    if inputs == 0 || shapes + dims == 0 {
        Ok(Vec::new())
    } else if shapes >= inputs {
        Ok(net.input_shape[..inputs].to_vec())
    } else if shapes > 0 {
        Err(format!("each `input` needs an `input_shape`, but {:?} have {shapes}", net.input))
    } else if dims >= 4 * inputs {
        let shape = |dims: &[i32]| BlobShape { dim: dims.iter().map(|&size| size.into()).collect() };
        Ok(net.input_dim.chunks(4).take(inputs).map(shape).collect())
    } else {
        Err(format!("each `input` needs four `input_dim` values, but {:?} have {dims}", net.input))
    }
}

/// The Input layer that stands for the top-level `input` fields.
fn input_layer(mut top: Vec<String>, shape: Vec<BlobShape>, layers: &[LayerParameter]) -> Option<LayerParameter> {
    if shape.is_empty() {
        // Old weights files name inputs without shapes, and Caffe drops those. A definition keeps the ones it needs.
        if layers.iter().any(|layer| !layer.blobs.is_empty()) {
            return None;
        }
        let mut is_first_read = HashMap::new();
        for layer in layers {
            for (blobs, is_read) in [(&layer.bottom, true), (&layer.top, false)] {
                for blob in blobs {
                    is_first_read.entry(blob).or_insert(is_read);
                }
            }
        }
        top.retain(|input| is_first_read.get(input) == Some(&true));
    }
    (!top.is_empty()).then(|| LayerParameter {
        name: Some("input".into()),
        r#type: Some("Input".into()),
        top,
        input_param: Some(InputParameter { shape }),
        ..Default::default()
    })
}

/// Replaces the old `solver_type` enum with the `type` string. Returns whether anything changed.
pub fn solver(solver: &mut SolverParameter) -> Result<bool> {
    if solver.solver_type.is_none() {
        return Ok(false);
    }
    if solver.r#type.is_some() {
        return Err(Error::Format("the solver has both `type` and the old `solver_type`; keep only `type`".into()));
    }
    let name = match solver.solver_type() {
        SolverType::Sgd => "SGD",
        SolverType::Nesterov => "Nesterov",
        SolverType::Adagrad => "AdaGrad",
        SolverType::Rmsprop => "RMSProp",
        SolverType::Adadelta => "AdaDelta",
        SolverType::Adam => "Adam",
    };
    solver.r#type = Some(name.into());
    solver.solver_type = None;
    Ok(true)
}
