//! Blobs, and their memory for NumPy.

use ferrocaffe_engine::{Blob, HostView, Shape, error, fork, shape};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::boundary::Outcome;
use crate::handle::Handle;

pub fn export(module: &Bound<'_, PyModule>) -> Outcome<()> {
    export!(module:
        blob_new(sizes), blob_shape(blob), blob_reshape(blob, sizes), blob_share(blob, owner), blob_view(blob, diff),
    );
    Ok(())
}

pub fn handles(blobs: &[Blob]) -> Vec<Handle<Blob>> {
    blobs.iter().cloned().map(Handle::new).collect()
}

fn blob_new(_: Python<'_>, sizes: Vec<i64>) -> Outcome<Handle<Blob>> {
    Ok(Handle::new(Blob::new(&shape::from_signed(&sizes)?)?))
}

fn blob_shape(_: Python<'_>, blob: Handle<Blob>) -> Outcome<Shape> {
    Ok(blob.shape())
}

fn blob_reshape(_: Python<'_>, blob: Handle<Blob>, sizes: Vec<i64>) -> Outcome<()> {
    Ok(blob.reshape(&shape::from_signed(&sizes)?)?)
}

fn blob_share(_: Python<'_>, blob: Handle<Blob>, owner: Handle<Blob>) -> Outcome<()> {
    Ok(blob.share_data(&owner)?)
}

/// What keeps an array's memory alive, and its values true.
struct ArrayOwner(HostView);

impl Drop for ArrayOwner {
    fn drop(&mut self) {
        self.0.note_writes();
    }
}

/// The owner, the address and the shape of an array over the data or the diff.
fn blob_view(py: Python<'_>, blob: Handle<Blob>, diff: bool) -> Outcome<(Handle<ArrayOwner>, usize, Py<PyTuple>)> {
    let (shape, storage) = (blob.shape(), blob.part(diff));
    if shape::count(&shape) != storage.len() {
        return Err(error!(State, "another thread is reshaping the blob").into());
    }
    if storage.device().is_some() {
        fork::check_gpu()?;
    }
    // Taking the GIL back can cost milliseconds, which only a replay is worth.
    let view = if storage.is_dropped() { py.detach(|| storage.escaped_view()) } else { storage.escaped_view() }?;
    let address = view.data_ptr().expose_provenance();
    Ok((Handle::new(ArrayOwner(view)), address, PyTuple::new(py, shape)?.unbind()))
}
