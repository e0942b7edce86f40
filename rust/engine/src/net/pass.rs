//! Cuts a pass at its host layers, and runs each part between them as one plan.

use std::ops::Range;

use super::structure::Structure;
use crate::layers::Logic;
use crate::runtime::{Request, Runner, Table};
use crate::update_rule::Rule;
use crate::{Result, ensure};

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
    let precedes_update = matches!(update, Update::Follows);
    let update = if let Update::Fused { rule, .. } = update { Some(rule) } else { None };
    let handover = runner.begin()?;
    let learns = !backward.is_empty() || update.is_some();
    ensure!(!(learns && runner.is_int8()), State, "int8 is for inference; ask for the precision fp32 to get gradients");
    let all = 0..net.layers.len();
    let is_cut = |&index: &usize| !net.layers[index].bottoms.is_empty();
    // A forward and a backward call share one plan, and its arena, unless a host layer comes between.
    let can_defer =
        update.is_none() && !net.host_layers.iter().any(|index| is_cut(index) || net.layers[*index].needs_backward);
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
    let (cuts, sources): (Vec<usize>, Vec<usize>) = hosts(&forward).into_iter().partition(is_cut);
    sources.into_iter().try_for_each(|index| forward_on_host(net, &runner.table, index))?;
    if can_defer && runner.expects_backward && !runner.is_int8() && forward == all && backward.is_empty() {
        return runner.run(net, &deferring);
    }

    let mut loss = 0.0;
    let mut rest = Request { forward, backward, deferred: false, update: update.cloned(), precedes_update };
    for index in cuts {
        loss += runner.run(net, &Request { forward: rest.forward.start..index, ..Request::default() })?;
        forward_on_host(net, &runner.table, index)?;
        // It stays in the range for the sake of its loss weights.
        rest.forward.start = index;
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

fn forward_on_host(net: &Structure, table: &Table, index: usize) -> Result<()> {
    let layer = &net.layers[index];
    let Logic::Host(host) = &layer.body else { return Ok(()) };
    let mut host = host.lock();
    host.reshape(&layer.io).and_then(|()| host.forward(&layer.io)).map_err(|error| layer.blame(error))?;
    layer.memory.tops.iter().try_for_each(|&top| table.restore_loss_weight(top))
}
