//! Cuts a pass at its host layers, and runs each part between them as one plan.

use std::ops::Range;

use super::structure::Structure;
use crate::layers::Logic;
use crate::runtime::{Hidden, Request, Runner};
use crate::update_rule::Rule;
use crate::{Result, error};

/// What happens to the weights after a pass.
#[derive(Clone, Copy)]
pub(crate) enum Update<'a> {
    None,
    /// The caller updates them, once it has seen the gradients.
    Follows,
    Fused {
        rule: &'a Rule,
        rate: f32,
    },
}

/// Runs layers forward, then layers backward, then an update. Returns the loss.
pub(super) fn run(
    net: &Structure,
    runner: &mut Runner,
    forward: Range<usize>,
    backward: Range<usize>,
    update: Update<'_>,
) -> Result<f32> {
    let is_both_ways = !forward.is_empty() && !backward.is_empty();
    // The pass then copies the weights that a replay needs, which costs far less than the update's copying them one by one.
    let precedes_update = match update {
        Update::None => is_both_ways && runner.expects_update,
        Update::Follows => true,
        Update::Fused { .. } => false,
    };
    runner.expects_update |= forward.is_empty() && backward.is_empty() && matches!(update, Update::Fused { .. });
    let update = if let Update::Fused { rule, .. } = update { Some(rule) } else { None };
    let handover = runner.begin()?;
    let inference = runner.inference_precision();
    if let Some(precision) = inference.filter(|_| !backward.is_empty() || update.is_some()) {
        return Err(error!(State, "{precision} is for inference; ask for the precision fp32 to get gradients"));
    }
    let all = 0..net.layers.len();
    let is_cut = |&index: &usize| !net.layers[index].bottoms.is_empty();
    let stays = net.matching_layers.is_empty() || runner.target().takes_box_matching;
    let on_cpu = if stays { &[][..] } else { &net.matching_layers };
    // A forward and a backward call share one plan, and its arena, unless a host layer comes between.
    let can_defer = update.is_none()
        && stays
        && !net.host_layers.iter().any(|index| is_cut(index) || net.layers[*index].needs_backward);
    let deferring = Request { forward: all.clone(), backward: all.clone(), deferred: true, ..Request::default() };

    if can_defer && forward.is_empty() && backward == all {
        if let Some(handover) = handover
            && runner.try_to_resume(&deferring, handover)?
        {
            return Ok(0.0);
        }
        if !std::mem::replace(&mut runner.expects_backward, true) {
            // From now on the deferred stage serves, so the blobs that this pass needs are not marked as wanted.
            runner.table.recover_all()?;
        }
    } else {
        drop(handover);
    }

    let hosts = |range: &Range<usize>| {
        net.host_layers.iter().copied().filter(|index| range.contains(index)).collect::<Vec<_>>()
    };
    let (mut cuts, sources): (Vec<usize>, Vec<usize>) = hosts(&forward).into_iter().partition(is_cut);
    cuts.extend(on_cpu.iter().filter(|index| forward.contains(index)));
    cuts.sort_unstable();
    sources.into_iter().try_for_each(|index| forward_on_host(net, runner, index))?;
    if can_defer && runner.expects_backward && inference.is_none() && forward == all && backward.is_empty() {
        return runner.run(net, &deferring);
    }

    let mut loss = 0.0;
    let mut rest = Request { forward, backward, update: update.cloned(), precedes_update, ..Request::default() };
    for index in cuts {
        loss += run_through_cut(net, runner, &mut rest.forward, index)?;
    }
    for index in hosts(&rest.backward).into_iter().rev().filter(|&index| net.layers[index].needs_backward) {
        let forward = std::mem::take(&mut rest.forward);
        loss += runner.run(net, &Request { forward, backward: index + 1..rest.backward.end, ..Request::default() })?;
        let layer = &net.layers[index];
        if let Logic::Host(host) = &layer.body {
            host.lock().backward(&layer.io).map_err(|error| layer.blame(error))?;
        }
        rest.backward.end = index;
    }
    Ok(loss + runner.run(net, &rest)?)
}

/// Runs the layers up to a cut, and the one there, and takes them off `forward`. Returns their loss.
fn run_through_cut(net: &Structure, runner: &mut Runner, forward: &mut Range<usize>, index: usize) -> Result<f32> {
    let layer = &net.layers[index];
    let has_loss = layer.loss_weights.iter().any(|&weight| weight != 0.0);
    let offload = layer.offload.as_ref().filter(|offload| !has_loss && offload.suits(&runner.target()));
    let before = Request { forward: forward.start..index, offloads: offload.is_some(), ..Request::default() };
    let mut loss = runner.run(net, &before)?;
    forward.start = index + 1;
    if let Some(offload) = offload {
        let id = runner.table.hidden(Hidden::Offloaded(index));
        offload.unpack(runner.table.blob(id), &layer.io).map_err(|error| layer.blame(error))?;
    } else if layer.is_on_host() {
        forward_on_host(net, runner, index)?;
        // It stays in the range for the sake of its loss weights.
        forward.start = index;
    } else {
        loss += runner.run(net, &Request { forward: index..index + 1, on_cpu: true, ..Request::default() })?;
    }
    Ok(loss)
}

fn forward_on_host(net: &Structure, runner: &Runner, index: usize) -> Result<()> {
    let layer = &net.layers[index];
    let Logic::Host(host) = &layer.body else { return Ok(()) };
    let mut host = host.lock();
    host.note_backend(&runner.backend()?);
    host.reshape(&layer.io).and_then(|()| host.forward(&layer.io)).map_err(|error| layer.blame(error))?;
    layer.memory.tops.iter().try_for_each(|&top| runner.table.restore_loss_weight(top))
}
