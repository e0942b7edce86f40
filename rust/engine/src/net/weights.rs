//! A net's weights: loading them by layer name, sharing them, and saving them.

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use ferrocaffe_proto::schema::{LayerParameter, NetParameter};
use ferrocaffe_proto::weights::{Quantization, StoredBlob, StoredLayer};
use ferrocaffe_proto::{files, headroom, weights};
use itertools::Itertools;

use super::{Net, NetLayer};
use crate::layers::{batch_norm, forks};
use crate::shape::describe;
use crate::{Blob, Result, ensure};

/// What a weights file holds for a net.
struct Matches<'a> {
    source: &'a str,
    loads: Vec<Load<'a>>,
    /// The scales of Normalize layers that were trained without one, as indices into [`Net::params`].
    unscaled: Vec<usize>,
    /// The layers that get no weights.
    untouched: Vec<String>,
}

/// One stored blob. It has the same position in the file's record as in the layer.
struct Load<'a> {
    layer: &'a NetLayer,
    record: usize,
    position: usize,
    /// The layer's calibration.
    input: Option<Quantization>,
}

impl Net {
    /// Loads a `.caffemodel`, binary or HDF5. Returns the names of the layers that got no weights from it.
    /// After an error the net's weights are as they were.
    pub fn load_weights(&self, path: &Path) -> Result<Vec<String>> {
        self.load_stored(weights::read(path)?, &path.display().to_string())
    }

    /// [`Net::load_weights`] from memory. `source` names the bytes in messages.
    pub fn load_weights_from(&self, bytes: &[u8], source: &str) -> Result<Vec<String>> {
        self.load_stored(weights::decode(bytes, source)?, source)
    }

    /// [`Net::load_weights`] from a decoded file.
    pub fn load_stored(&self, mut stored: Vec<StoredLayer>, source: &str) -> Result<Vec<String>> {
        let matches = self.match_stored(&mut stored, source)?;
        // Each stored blob is freed as soon as it is copied, so that the weights are never in memory twice.
        self.load_matches(matches, |record, position| stored[record].blobs[position].take())
    }

    /// [`Net::load_stored`] that leaves the caller its values.
    pub fn copy_stored(&self, stored: &mut [StoredLayer], source: &str) -> Result<Vec<String>> {
        let matches = self.match_stored(stored, source)?;
        self.load_matches(matches, |record, position| stored[record].blobs[position].as_ref())
    }

    /// Fails where loading would. The net does not change.
    pub fn check_stored(&self, stored: &mut [StoredLayer], source: &str) -> Result<()> {
        self.match_stored(stored, source).map(drop)
    }

    /// Finds the parameter for each stored blob, and checks that it fits. The net does not change.
    fn match_stored<'a>(&'a self, stored: &mut [StoredLayer], source: &'a str) -> Result<Matches<'a>> {
        let targets = self.layers_by_weights_name();
        for StoredLayer { name, blobs, .. } in stored.iter_mut() {
            match targets.get(name.as_str()).map(|&index| self.layers()[index].type_name()) {
                Some("BatchNorm") => batch_norm::upgrade_stored(blobs),
                Some("BN") => forks::bn::upgrade_stored(blobs),
                _ => {}
            }
        }
        let offered = || stored.iter().filter(|layer| !layer.blobs.is_empty()).map(|layer| layer.name.as_str());
        let names_with_blobs: HashSet<&str> = offered().collect();
        let (mut loads, mut unscaled) = (Vec::new(), Vec::new());
        let mut loaded = vec![false; self.params().len()];
        for (record, StoredLayer { name, blobs, input }) in stored.iter().enumerate() {
            let Some(&index) = targets.get(name.as_str()) else { continue };
            let layer = &self.layers()[index];
            if blobs.is_empty() && names_with_blobs.contains(name.as_str()) {
                continue;
            }
            if blobs.is_empty() && layer.type_name() == "Normalize" {
                // In the forks for face recognition it has no scale.
                unscaled.extend(&layer.param_indices);
                continue;
            }
            self.check_blobs(index, blobs).map_err(|error| layer.blame(error).within(source))?;
            for position in blobs.iter().positions(Option::is_some) {
                loads.push(Load { layer, record, position, input: *input });
                loaded[layer.param_indices[position]] = true;
            }
        }

        let is_untouched = |layer: &&NetLayer| layer.param_indices.iter().any(|&param| !loaded[param]);
        let untouched = self.layers().iter().filter(is_untouched).map(NetLayer::name).unique();
        let untouched: Vec<String> = untouched.map(String::from).collect();
        ensure!(
            untouched.is_empty() || !loads.is_empty(),
            File,
            "{source}: no layer of the net gets any weights: the net's are {}, and the file's are {}",
            some_names(untouched.iter().map(String::as_str)),
            some_names(offered())
        );
        Ok(Matches { source, loads, unscaled, untouched })
    }

    /// `values` gives a stored blob by its record and its position there. Returns the layers that got no weights.
    fn load_matches<B: Borrow<StoredBlob>>(
        &self,
        Matches { source, loads, unscaled, untouched }: Matches<'_>,
        mut values: impl FnMut(usize, usize) -> Option<B>,
    ) -> Result<Vec<String>> {
        let load = |Load { layer, record, position, .. }| {
            values(record, position).map_or(Ok(()), |values| layer.params()[position].load(values.borrow(), false))?;
            self.params()[layer.param_indices[position]].set_lacks_weights(false);
            Result::<()>::Ok(())
        };
        self.exclusively(|| {
            loads.iter().try_for_each(|load| load.layer.params()[load.position].data().reserve())?;
            self.calibrate(loads.iter().map(|load| (load.layer.name(), load.input)))?;
            loads.into_iter().try_for_each(load)
        })?;
        unscaled.into_iter().for_each(|param| self.params()[param].set_lacks_weights(false));
        if !untouched.is_empty() {
            log::warn!("{source} has no weights for these layers, which keep theirs: {}", untouched.join(", "));
        }
        Ok(untouched)
    }

    /// The layers by name. Of several with one name, the first with weights is meant.
    fn layers_by_weights_name(&self) -> HashMap<&str, usize> {
        let indices = self.all_layers().rev().sorted_by_key(|&index| !self.layers()[index].params().is_empty());
        indices.map(|index| (self.layers()[index].name(), index)).collect()
    }

    fn owns(&self, layer: usize, position: usize) -> bool {
        let param = &self.params()[self.layers()[layer].param_indices[position]];
        param.layer == layer && param.position == position
    }

    /// Fails unless the stored blobs suit the layer. Only shared parameters may be missing.
    fn check_blobs(&self, index: usize, stored: &[Option<StoredBlob>]) -> Result<()> {
        let params = self.layers()[index].params();
        let (given, needed) = (stored.iter().flatten().count(), params.len());
        let is_there = |position| stored.get(position).is_some_and(Option::is_some) || !self.owns(index, position);
        let fits = (0..needed).all(is_there) && stored.len() <= needed;
        ensure!(fits, Shape, "the file has {given} blobs for it, but it has {needed} parameters");
        for (position, (param, blob)) in params.iter().zip(stored).enumerate() {
            let checked = blob.as_ref().map_or(Ok(()), |blob| param.check_fits(blob));
            checked.map_err(|error| error.within(format_args!("parameter {position}")))?;
        }
        Ok(())
    }

    /// Makes this net's layers use the very weights of the other net's layers of the same names.
    pub fn share_weights_with(&self, other: &Self) -> Result<()> {
        let targets = self.layers_by_weights_name();
        let (mut sources, mut lacking) = (HashMap::new(), Vec::new());
        for source in other.layers().iter().filter(|layer| !layer.params().is_empty()) {
            let Some(layer) = targets.get(source.name()).map(|&index| &self.layers()[index]) else { continue };
            let shapes = |layer: &NetLayer| layer.params().iter().map(|blob| describe(&blob.shape())).join(", ");
            let (own, offered) = (shapes(layer), shapes(source));
            ensure!(
                own == offered,
                Shape,
                "layer '{}' has parameters [{own}], but the other net's has [{offered}]",
                layer.name()
            );
            sources.extend(layer.param_indices.iter().zip(source.params()));
            let lacks = source.param_indices.iter().map(|&index| other.params()[index].lacks_weights());
            lacking.extend(layer.param_indices.iter().zip(lacks));
        }
        // Layers that share a parameter within this net must go on doing so.
        let mut params = self.layers().iter().flat_map(|layer| layer.params().iter().zip(&layer.param_indices));
        self.exclusively(|| {
            params.try_for_each(|(blob, index)| sources.get(index).map_or(Ok(()), |source| blob.share_data(source)))
        })?;
        lacking.into_iter().for_each(|(&index, lacks)| self.params()[index].set_lacks_weights(lacks));
        let names = other.layers().iter().filter(|layer| !layer.params().is_empty()).map(NetLayer::name);
        let calibration = other.calibration();
        self.calibrate(names.map(|name| (name, calibration.get(name).copied())))
    }

    /// The net with its weights, as a `.caffemodel` holds it.
    pub fn to_proto(&self, with_diff: bool) -> Result<NetParameter> {
        let _room = headroom::claim_for_layers(self.layers().iter().map(|layer| &*layer.definition), 2)?;
        let with_weights = |layer: &NetLayer| {
            let blobs = layer.params().iter().map(|blob| Ok(blob.to_stored(with_diff)?.into_proto()));
            Ok(LayerParameter { blobs: blobs.collect::<Result<_>>()?, ..(*layer.definition).clone() })
        };
        let layer = self.exclusively(|| self.layers().iter().map(with_weights).collect::<Result<_>>())?;
        Ok(NetParameter { name: Some(self.name().to_owned()), layer, ..NetParameter::default() })
    }

    /// Writes a `.caffemodel`, atomically.
    pub fn save(&self, path: &Path) -> Result<()> {
        Ok(files::write_binary(&self.to_proto(false)?, path)?)
    }

    /// Writes the weights in Caffe's HDF5 layout, atomically.
    pub fn save_hdf5(&self, path: &Path, with_diff: bool) -> Result<()> {
        let _room = headroom::claim(self.params().len() * 512, self.params().len() * 3)?;
        let stored = |(index, layer): (usize, &NetLayer)| {
            let owned = |(position, blob): (usize, &Blob)| {
                self.owns(index, position).then(|| blob.to_stored(with_diff)).transpose()
            };
            let blobs = layer.params().iter().enumerate().map(owned).collect::<Result<_>>()?;
            Ok(StoredLayer { name: layer.name().to_owned(), blobs, input: None })
        };
        let with_params = self.layers().iter().enumerate().filter(|(_, layer)| !layer.params().is_empty());
        let distinct = with_params.unique_by(|(_, layer)| layer.name());
        let layers = self.exclusively(|| distinct.map(stored).collect::<Result<Vec<_>>>())?;
        Ok(weights::write_hdf5(&layers, path)?)
    }
}

/// The first few names, for a message.
fn some_names<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let first: Vec<&str> = names.by_ref().take(5).collect();
    match names.count() {
        0 if first.is_empty() => "none".to_owned(),
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
