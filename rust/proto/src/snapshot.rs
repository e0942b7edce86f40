//! Solver states (`.solverstate`), binary or HDF5.

use std::path::Path;

use prost::Name;

use crate::hdf5::{self, Reader, Writer};
use crate::schema::SolverState;
use crate::weights::{self, StoredBlob};
use crate::wire::{self, Value};
use crate::{Error, Result, files, headroom, sniff};

/// Reads a solver state in either format.
pub fn read_state(path: &Path) -> Result<SolverState> {
    if hdf5::is_hdf5_file(path) {
        return read_hdf5(&Reader::open(path)?);
    }
    let (bytes, source) = (files::read_bytes(path)?, path.to_string_lossy());
    if hdf5::is_hdf5(&bytes) {
        return read_hdf5(&Reader::from_bytes(&bytes, &source)?);
    }
    match (sniff::identify(&bytes), sniff::binary_kind(&bytes)) {
        (_, Some(sniff::SOLVER_STATE)) | (None, None) => {}
        (None, Some(sniff::WEIGHTS)) => return Err(weights_given(&source)),
        (Some(actual), _) | (_, Some(actual)) => return Err(sniff::mistaken(&source, sniff::SOLVER_STATE, actual)),
    }
    let state = decode(&bytes, &source)?;
    if state.iter.is_none() {
        return Err(sniff::mistaken(&source, sniff::SOLVER_STATE, "a file without an iteration count"));
    }
    Ok(state)
}

/// Takes the history apart itself, since prost would need up to twice its size, and could not fail.
fn decode(bytes: &[u8], source: &str) -> Result<SolverState> {
    const HISTORY: u32 = 3;
    crate::validate(SolverState::NAME, bytes, source)?;
    let (mut reader, mut history, mut rest) = (wire::Reader(bytes), Vec::new(), Vec::new());
    let mut unread = bytes;
    while let Some(field) = reader.field().map_err(|cause| Error::format(source, cause))? {
        let encoded = &unread[..unread.len() - reader.0.len()];
        unread = reader.0;
        if let (HISTORY, Value::Bytes(blob)) = field {
            let blame = |cause| Error::format(source, format_args!("history {}: {cause}", history.len()));
            let blob = weights::decode_blob(blob).map_err(|error| error.restate(blame))?;
            headroom::try_reserve(&mut history, 1)?;
            history.push(blob.into_proto());
        } else {
            headroom::try_reserve(&mut rest, encoded.len())?;
            rest.extend_from_slice(encoded);
        }
    }
    Ok(SolverState { history, ..crate::decode(&rest, source)? })
}

fn weights_given(source: &str) -> Error {
    let cause = "holds weights (.caffemodel), but a .solverstate is needed to resume; to fine-tune, give it as weights";
    Error::format(source, cause)
}

fn read_hdf5(file: &Reader) -> Result<SolverState> {
    let root = file.root();
    let Some(history) = root.group("history")? else {
        return Err(match root.group("data")? {
            Some(_) => weights_given(file.source()),
            None => sniff::mistaken(file.source(), sniff::SOLVER_STATE, "HDF5 without a group \"history\""),
        });
    };
    let mut datasets = history.datasets()?;
    // Numeric order, for names that are numbers.
    datasets.sort_by(|(left, _), (right, _)| (left.len(), left).cmp(&(right.len(), right)));
    let blobs = datasets.iter().enumerate().map(|(index, (name, dataset))| {
        if *name != index.to_string() {
            return Err(Error::format(file.source(), format_args!("the history lacks blob {index}")));
        }
        Ok(StoredBlob { shape: dataset.shape()?, data: dataset.read()?, ..Default::default() }.into_proto())
    });
    Ok(SolverState {
        iter: Some(root.required_dataset("iter")?.read_integer()?),
        learned_net: root.dataset("learned_net")?.map(|name| name.read_string()).transpose()?,
        current_step: Some(root.required_dataset("current_step")?.read_integer()?),
        history: blobs.collect::<Result<_>>()?,
        minimum_loss: root.dataset("minimum_loss")?.map(|loss| loss.read()).transpose()?.and_then(|mut all| all.pop()),
        iter_last_event: root.dataset("iter_last_event")?.map(|event| event.read_integer()).transpose()?,
    })
}

/// Writes a solver state as Caffe's HDF5 snapshots hold it.
pub fn write_state_hdf5(state: &SolverState, path: &Path) -> Result<()> {
    let _room = Writer::claim_for(state.history.len())?;
    let least_loss = [state.minimum_loss()];
    let mut file = Writer::new(path);
    file.add_integer("iter", state.iter())?;
    file.add_integer("current_step", state.current_step())?;
    if let Some(learned_net) = &state.learned_net {
        file.add_string("learned_net", learned_net)?;
    }
    if let Some(iteration) = state.iter_last_event {
        file.add_integer("iter_last_event", iteration)?;
        file.add_floats("minimum_loss", &[1], &least_loss)?;
    }
    file.add_group("history")?;
    let history = state.history.iter().map(StoredBlob::from_proto).collect::<Result<Vec<_>>>()?;
    for (index, blob) in history.iter().enumerate() {
        file.add_floats(&format!("history/{index}"), &blob.shape, &blob.data)?;
    }
    file.finish()
}
