//! Rewrites a net's definition into the layers that run: those of its state, with Splits between them.

use std::collections::{BTreeSet, HashMap, HashSet};

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{LayerParameter, NetParameter, NetState, NetStateRule};

use crate::layers::{Sharing, registry};
use crate::{Result, ensure, error};

/// The layers whose rules admit the state, each with its phase set.
pub fn filter(layers: Vec<LayerParameter>, state: &NetState) -> Result<Vec<LayerParameter>> {
    let mut kept = Vec::with_capacity(layers.len());
    for mut layer in layers {
        let one_kind = layer.include.is_empty() || layer.exclude.is_empty();
        ensure!(one_kind, Definition, "layer '{}' has both include and exclude rules", layer.name());
        let any_met = |rules: &[NetStateRule]| rules.iter().any(|rule| meets(state, rule));
        if (layer.include.is_empty() || any_met(&layer.include)) && !any_met(&layer.exclude) {
            layer.phase.get_or_insert(state.phase().into());
            kept.push(layer);
        }
    }
    Ok(kept)
}

fn meets(state: &NetState, rule: &NetStateRule) -> bool {
    rule.phase.is_none_or(|_| rule.phase() == state.phase())
        && rule.min_level.is_none_or(|least| state.level() >= least)
        && rule.max_level.is_none_or(|most| state.level() <= most)
        && rule.stage.iter().all(|stage| state.stage.contains(stage))
        && !rule.not_stage.iter().any(|stage| state.stage.contains(stage))
}

/// Only the layers, and the tops of Input layers, that these blobs depend on.
pub fn needed_for(layers: Vec<LayerParameter>, blobs: &[String]) -> Result<Vec<LayerParameter>> {
    let mut names: Vec<&String> = layers.iter().flat_map(|layer| &layer.top).collect();
    names.dedup();
    if let Some(unknown) = blobs.iter().find(|blob| !names.contains(blob)) {
        return Err(error!(InvalidArgument, "the net has no blob '{unknown}'; it has {names:?}"));
    }
    let mut roots: HashMap<String, String> = HashMap::new();
    for layer in layers.iter().filter(|layer| Sharing::of(layer).is_some()) {
        let root = layer.bottom.first().map(|bottom| roots.get(bottom).unwrap_or(bottom).clone());
        roots.extend(layer.top.iter().filter_map(|top| Some((top.clone(), root.clone()?))));
    }
    let root = |blob: &String| roots.get(blob).unwrap_or(blob).clone();

    let mut needed = HashSet::<String>::from_iter(blobs.iter().cloned());
    let mut kept = Vec::new();
    let mut needed_roots: HashSet<String> = blobs.iter().map(root).collect();
    for mut layer in layers.into_iter().rev() {
        // An in-place layer changes every blob that shares its memory.
        let overwrites = |(top, bottom)| top == bottom && needed_roots.contains(&root(top));
        if !layer.top.iter().any(|top| needed.contains(top)) && !layer.top.iter().zip(&layer.bottom).any(overwrites) {
            continue;
        }
        if layer.r#type() == "Input" {
            let mut is_needed = layer.top.iter().map(|top| needed.contains(top));
            let shapes = &mut layer.input_param.get_or_insert_default().shape;
            if shapes.len() > 1 {
                shapes.retain(|_| is_needed.next() == Some(true));
            }
            layer.top.retain(|top| needed.contains(top));
        }
        needed_roots.extend(layer.bottom.iter().map(root));
        needed.extend(layer.bottom.iter().cloned());
        kept.push(layer);
    }
    kept.reverse();
    Ok(kept)
}

/// The sorted names of the blobs that no layer of a filtered definition reads. It checks all that needs no shapes.
pub fn output_names(definition: &NetParameter) -> Result<Vec<String>> {
    registry::check_types(&definition.layer)?;
    let mut unread = BTreeSet::new();
    // For a copy of the values of any blobs.
    let _room = headroom::claim_for_net(definition, 0)?;
    for layer in insert_splits(definition.layer.clone(), &definition.state.clone().unwrap_or_default())? {
        for bottom in &layer.bottom {
            unread.remove(bottom);
        }
        unread.extend(layer.top);
    }
    Ok(unread.into_iter().collect())
}

/// One top of one layer.
struct Fan {
    /// The name of its Split, if it needs one.
    split: String,
    loss_weight: f32,
    readers: usize,
    /// How many of the Split's tops are taken.
    taken: usize,
}

impl Fan {
    fn branches(&self) -> usize {
        self.readers + usize::from(self.loss_weight != 0.0)
    }
}

/// Gives every reader of a top its own copy, under Caffe's names. A loss weight counts as the first reader.
pub(super) fn insert_splits(layers: Vec<LayerParameter>, state: &NetState) -> Result<Vec<LayerParameter>> {
    let mut fans: Vec<Fan> = Vec::new();
    let mut latest: HashMap<&str, usize> = HashMap::new();
    let mut sources = Vec::new();
    for layer in &layers {
        for bottom in &layer.bottom {
            let unknown = || {
                error!(Definition, "layer '{}' reads the blob '{bottom}', which no earlier layer makes", layer.name())
            };
            let fan = *latest.get(bottom.as_str()).ok_or_else(unknown)?;
            fans[fan].readers += 1;
            sources.push(fan);
        }
        for (index, top) in layer.top.iter().enumerate() {
            let loss_weight = layer.loss_weight.get(index).copied().unwrap_or(0.0);
            let split = format!("{top}_{}_{index}_split", layer.name());
            latest.insert(top, fans.len());
            fans.push(Fan { split, loss_weight, readers: 0, taken: usize::from(loss_weight != 0.0) });
        }
    }

    let mut result = Vec::with_capacity(layers.len());
    let mut sources = sources.into_iter();
    let mut first_fan = 0;
    for mut layer in layers {
        for (bottom, fan) in layer.bottom.iter_mut().zip(&mut sources) {
            let fan = &mut fans[fan];
            if fan.branches() > 1 {
                *bottom = format!("{}_{}", fan.split, fan.taken);
                fan.taken += 1;
            }
        }
        let (own_fans, mut splits) = (&fans[first_fan..][..layer.top.len()], Vec::new());
        for (index, fan) in own_fans.iter().enumerate().filter(|(_, fan)| fan.branches() > 1) {
            splits.push(split_layer(fan, &layer.top[index], state));
            // The weight moves to the Split. An explicit zero keeps a loss layer from counting twice.
            layer.loss_weight.get_mut(index).into_iter().for_each(|weight| *weight = 0.0);
        }
        first_fan += layer.top.len();
        result.push(layer);
        result.append(&mut splits);
    }
    Ok(result)
}

fn split_layer(fan: &Fan, bottom: &str, state: &NetState) -> LayerParameter {
    let weights = (0..fan.branches()).map(|branch| if branch == 0 { fan.loss_weight } else { 0.0 });
    LayerParameter {
        name: Some(fan.split.clone()),
        r#type: Some("Split".to_owned()),
        bottom: vec![bottom.to_owned()],
        top: (0..fan.branches()).map(|branch| format!("{}_{branch}", fan.split)).collect(),
        loss_weight: if fan.loss_weight == 0.0 { Vec::new() } else { weights.collect() },
        phase: Some(state.phase().into()),
        ..LayerParameter::default()
    }
}
