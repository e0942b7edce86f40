//! Weights in HDF5: the datasets `data/<layer>/<index>` and, optionally, `diff/<layer>/<index>`.

use std::collections::HashMap;
use std::path::Path;

use super::{StoredBlob, StoredLayer};
use crate::hdf5::{Group, Reader, Writer};
use crate::limits::Budget;
use crate::{Error, Result, headroom, sniff};

/// More parameters than any layer has; it bounds what a dataset's name can make us allocate.
const MAX_BLOB_INDEX: usize = 255;

pub fn read(file: &Reader) -> Result<Vec<StoredLayer>> {
    let root = file.root();
    let Some(data) = root.group("data")? else {
        let actual =
            if root.group("history")?.is_some() { sniff::SOLVER_STATE } else { "HDF5 without a group \"data\"" };
        return Err(sniff::mistaken(file.source(), sniff::WEIGHTS, actual));
    };
    let (mut layers, mut budget) = (Vec::new(), Budget::default());
    // A layer with slashes in its name is a nest of groups.
    let mut pending = vec![(None, data, root.group("diff")?)];
    while let Some((name, data, diff)) = pending.pop() {
        let children = data.groups()?;
        let is_leaf = children.is_empty();
        let mut diffs: HashMap<_, _> = diff.as_ref().map(Group::groups).transpose()?.into_iter().flatten().collect();
        for (part, child) in children.into_iter().rev() {
            budget.add_layer().map_err(|cause| Error::format(file.source(), cause))?;
            let child_diff = diffs.remove(&part);
            pending.push((
                Some(name.as_ref().map_or(part.clone(), |name| format!("{name}/{part}"))),
                child,
                child_diff,
            ));
        }
        let Some(name) = name else { continue };
        let blobs = read_blobs(&data, diff.as_ref(), file.source(), &name)?;
        if is_leaf || !blobs.is_empty() {
            headroom::try_reserve(&mut layers, 1)?;
            layers.push(StoredLayer { name, blobs, input: None });
        }
    }
    Ok(layers)
}

fn read_blobs(data: &Group, diff: Option<&Group>, source: &str, layer: &str) -> Result<Vec<Option<StoredBlob>>> {
    let fail = |cause: String| Error::format(source, format_args!("layer \"{layer}\": {cause}"));
    let mut blobs = Vec::new();
    for (name, dataset) in data.datasets()? {
        let index = name.parse::<usize>().ok().filter(|&index| index <= MAX_BLOB_INDEX);
        let index = index.ok_or_else(|| fail(format!("the dataset \"{name}\" is not named by a blob's index")))?;
        let diff = diff.map(|diff| diff.dataset(&name)).transpose()?.flatten();
        let blob = StoredBlob {
            shape: dataset.shape()?,
            legacy_shape: false,
            data: dataset.read()?,
            diff: diff.map(|diff| diff.read()).transpose()?.unwrap_or_default(),
        };
        blob.check_counts().map_err(fail)?;
        blobs.resize(blobs.len().max(index + 1), None);
        blobs[index] = Some(blob);
    }
    Ok(blobs)
}

/// Writes weights as Caffe's HDF5 snapshots hold them, with the diffs of the blobs that have one.
pub fn write_hdf5(layers: &[StoredLayer], path: &Path) -> Result<()> {
    let _room = Writer::claim_for(layers.iter().map(|layer| 2 * (1 + layer.blobs.len())).sum())?;
    let mut file = Writer::new(path);
    file.add_group("data")?;
    for layer in layers.iter().filter(|layer| !layer.blobs.is_empty()) {
        file.add_group(&format!("data/{}", layer.name))?;
        for (index, blob) in layer.blobs.iter().enumerate() {
            let Some(blob) = blob else { continue };
            file.add_floats(&format!("data/{}/{index}", layer.name), &blob.shape, &blob.data)?;
            if !blob.diff.is_empty() {
                file.add_floats(&format!("diff/{}/{index}", layer.name), &blob.shape, &blob.diff)?;
            }
        }
    }
    if let Some(layer) = layers.iter().find(|layer| layer.name.contains('/') && !layer.blobs.is_empty()) {
        let (path, name) = (path.display(), &layer.name);
        log::warn!("{path}: BVLC Caffe cannot load layers with a slash in their name, such as \"{name}\", from HDF5");
    }
    file.finish()
}
