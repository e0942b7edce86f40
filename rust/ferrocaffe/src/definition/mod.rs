//! Edits of the definitions of nets and solvers.

mod deploy;
mod detection;
mod inputs;
mod stand_ins;

use std::collections::HashSet;

pub(crate) use deploy::unused_name;
pub use deploy::{DataLayer, Deployed, deploy};
pub(crate) use detection::detection_layers;
use ferrocaffe_engine::{Phase, Result, error, layers_in_state, layers_needed_for, solver};
use ferrocaffe_proto::schema::{LayerParameter, NetParameter, NetState, SolverParameter};
use ferrocaffe_proto::{headroom, text, upgrade};
pub use inputs::{
    ImageLayer, feed_from_caller, memory_data_to_inputs, reads_files, set_batch_size, set_image_size,
    video_data_to_inputs,
};
pub(crate) use inputs::{is_input, set_input_shapes};
pub use stand_ins::reshape_sources;

/// Adds `state` to what a file says.
pub fn merge_state(own: &mut Option<NetState>, state: NetState) {
    let own = own.get_or_insert_default();
    own.phase = state.phase.or(own.phase);
    own.level = state.level.or(own.level);
    own.stage.extend(state.stage);
}

/// Leaves only the layers whose rules admit the net's own state.
pub fn filter_by_state(net: NetParameter) -> Result<NetParameter> {
    headroom::check(size_of_val(&net.layer[..]), 1)?;
    Ok(NetParameter { layer: layers_in_state(net.layer, &net.state.clone().unwrap_or_default())?, ..net })
}

/// Leaves only the layers of the phase, under the state that the solver gives it, and drops their rules.
pub fn in_phase(mut net: NetParameter, solver: &SolverParameter, phase: Phase) -> Result<NetParameter> {
    let _room = headroom::claim_for_net(&net, 2)?;
    upgrade::net(&mut net).map_err(|cause| error!(Definition, "{cause}"))?;
    let given = match phase {
        Phase::Train => solver.train_state.as_ref(),
        Phase::Test => solver.test_state.first(),
    };
    merge_state(&mut net.state, NetState { phase: Some(phase.into()), ..given.cloned().unwrap_or_default() });
    let mut net = filter_by_state(net)?;
    for layer in &mut net.layer {
        layer.include.clear();
        layer.exclude.clear();
    }
    net.state.get_or_insert_default().stage.clear();
    Ok(net)
}

/// Leaves only the layers and inputs that these blobs depend on.
pub fn prune(net: NetParameter, blobs: &[String]) -> Result<NetParameter> {
    let _room = headroom::claim_for_net(&net, 2)?;
    Ok(NetParameter { layer: layers_needed_for(net.layer, blobs)?, ..net })
}

/// Makes the large parameters of an upgraded definition start as zeros, which take neither time nor memory.
pub fn strip_fillers(net: &mut NetParameter) {
    for layer in &mut net.layer {
        layer.convolution_param.iter_mut().for_each(|param| param.weight_filler = None);
        layer.inner_product_param.iter_mut().for_each(|param| param.weight_filler = None);
        layer.embed_param.iter_mut().for_each(|param| param.weight_filler = None);
        layer.lstm_param.iter_mut().for_each(|param| param.weight_filler = None);
        layer.recurrent_param.iter_mut().for_each(|param| param.weight_filler = None);
    }
}

/// [`strip_fillers`], and drops the weights that stand in the definition itself.
pub fn strip_weights(net: &mut NetParameter) {
    net.layer.iter_mut().for_each(|layer| layer.blobs.clear());
    strip_fillers(net);
}

/// A copy that is only to be looked at: its net writes no file and draws no large weights.
pub fn for_inspection(net: &NetParameter) -> Result<NetParameter> {
    let mut net = copy_of(net)?;
    strip_fillers(&mut net);
    for layer in net.layer.iter_mut().filter(|layer| layer.r#type() == "HDF5Output") {
        layer.r#type = Some("Silence".to_owned());
    }
    net.layer
        .iter_mut()
        .flat_map(|layer| &mut layer.detection_evaluate_param)
        .for_each(|own| own.name_size_file = None);
    Ok(net)
}

/// Names may hold anything, so only `settings` go through the text format.
pub(crate) fn layer(name: &str, kind: &str, bottoms: &[&str], tops: &[&str], settings: &str) -> Result<LayerParameter> {
    let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    Ok(LayerParameter {
        name: Some(name.to_owned()),
        r#type: Some(kind.to_owned()),
        bottom: owned(bottoms),
        top: owned(tops),
        ..text::parse(settings.as_bytes(), kind)?
    })
}

pub(crate) fn copy_of(net: &NetParameter) -> Result<NetParameter> {
    let _room = headroom::claim_for_net(net, 1)?;
    Ok(net.clone())
}

/// A solver for this net that neither logs, tests nor takes snapshots unless it is asked to.
pub fn worker_solver(solver: &SolverParameter, net: NetParameter, snapshot_prefix: String) -> SolverParameter {
    SolverParameter {
        net: None,
        net_param: Some(net),
        train_net: None,
        train_net_param: None,
        train_state: None,
        snapshot_prefix: Some(snapshot_prefix),
        ..solver::silenced(solver)
    }
}

fn is_metric(layer: &LayerParameter) -> bool {
    layer.r#type().ends_with("Loss")
        || matches!(layer.r#type(), "Accuracy" | "DetectionEvaluate")
        || layer.loss_weight.iter().any(|&w| w != 0.0)
}

/// What a net's outputs would be without its losses and accuracies. Labels are not among them.
pub fn predictions(layers: &[LayerParameter]) -> Vec<String> {
    let (mut unread, mut metrics) = (Vec::<String>::new(), HashSet::new());
    for layer in layers {
        if is_metric(layer) || layer.bottom.iter().any(|bottom| metrics.contains(bottom)) {
            metrics.extend(&layer.top);
        } else if layer.r#type() != "Input" {
            unread.retain(|name| !layer.bottom.contains(name));
            unread.extend_from_slice(&layer.top);
        }
    }
    unread
}
