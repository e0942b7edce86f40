//! Brings old definitions to today's schema, so that the engine knows only one.

mod v0;
mod v1;

use crate::limits::Budget;
use crate::schema::solver_parameter::SolverType;
use crate::schema::{BlobShape, InputParameter, LayerParameter, NetParameter, SolverParameter};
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
    let input_layer = input_layer(net).map_err(Error::Format)?;
    let mut changed = !net.layers.is_empty() || !net.input.is_empty();
    if !net.layers.is_empty() {
        v0::upgrade(&mut net.layers).map_err(Error::Format)?;
        net.layer = std::mem::take(&mut net.layers).into_iter().map(v1::upgrade).collect();
    }
    if !net.input.is_empty() {
        net.layer.splice(..0, input_layer);
        net.input.clear();
        net.input_shape.clear();
        net.input_dim.clear();
    }
    // BatchNorm's statistics were once frozen by the definition, with three `param` entries.
    for layer in net.layer.iter_mut().filter(|layer| layer.r#type() == "BatchNorm" && layer.param.len() == 3) {
        for spec in &mut layer.param {
            changed |= spec.lr_mult.replace(0.0) != Some(0.0);
            changed |= spec.decay_mult.replace(0.0) != Some(0.0);
        }
    }
    Ok(changed)
}

/// The Input layer that stands for the top-level `input` fields. Old weights files name inputs without shapes.
fn input_layer(net: &NetParameter) -> Result<Option<LayerParameter>, String> {
    let (inputs, shapes, dims) = (net.input.len(), net.input_shape.len(), net.input_dim.len());
    let shape = if inputs == 0 || shapes + dims == 0 {
        return Ok(None);
    } else if shapes >= inputs {
        net.input_shape[..inputs].to_vec()
    } else if shapes > 0 {
        return Err(format!("each `input` needs an `input_shape`, but {:?} have {shapes}", net.input));
    } else if dims >= 4 * inputs {
        let shape = |dims: &[i32]| BlobShape { dim: dims.iter().map(|&size| size.into()).collect() };
        net.input_dim.chunks(4).take(inputs).map(shape).collect()
    } else {
        return Err(format!("each `input` needs four `input_dim` values, but {:?} have {dims}", net.input));
    };
    Ok(Some(LayerParameter {
        name: Some("input".into()),
        r#type: Some("Input".into()),
        top: net.input.clone(),
        input_param: Some(InputParameter { shape }),
        ..Default::default()
    }))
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
