//! Nets.

use std::path::PathBuf;
use std::sync::Arc;

use ferrocaffe::definition::merge_state;
use ferrocaffe_engine::layers::{LentArray, MemoryData};
use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Blob, Net, NetLayer, NetOptions, Phase, error};
use ferrocaffe_inspect::drawing;
use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::NetState;
use pyo3::prelude::*;

use crate::blob::handles;
use crate::boundary::{Outcome, call_python};
use crate::handle::Handle;
use crate::layer::PythonLayer;

pub fn export(module: &Bound<'_, PyModule>) -> Outcome<()> {
    export!(module:
        net_load(path, phase, level, stages, rank, count), net_name(net), net_blobs(net), net_inputs(net),
        net_outputs(net), net_layers(net), net_layer_params(net, index), net_python_link(net, index),
        net_forward(net, start, end), net_backward(net, start, end), net_reshape(net), net_clear_param_diffs(net),
        net_load_weights(net, path), net_share_weights(net, owner), net_save(net, path), net_save_hdf5(net, path),
        net_lend_arrays(net, data, labels), net_set_hook(net, hook), net_svg(net),
    );
    Ok(())
}

fn net_load(
    py: Python<'_>,
    path: PathBuf,
    phase: i32,
    level: i32,
    stage: Vec<String>,
    rank: usize,
    count: usize,
) -> Outcome<Handle<Net>> {
    Phase::try_from(phase).map_err(|_| error!(InvalidArgument, "the phase is {phase}; expected TRAIN or TEST"))?;
    py.detach(|| {
        let mut definition = files::read_net(&path)?;
        merge_state(&mut definition.state, NetState { phase: Some(phase), level: Some(level), stage });
        let net = Shard::of_rank(rank, count)?.net(&definition, NetOptions::default());
        Ok(Handle::new(net.map_err(|error| error.within(path.display()))?))
    })
}

fn net_name(_: Python<'_>, net: Handle<Net>) -> Outcome<String> {
    Ok(net.name().to_owned())
}

/// Each one's name, handle and loss weight.
fn net_blobs(_: Python<'_>, net: Handle<Net>) -> Outcome<Vec<(String, Handle<Blob>, f32)>> {
    Ok(net.blobs().iter().map(|own| (own.name.clone(), Handle::new(own.blob.clone()), own.loss_weight)).collect())
}

fn net_inputs(_: Python<'_>, net: Handle<Net>) -> Outcome<Vec<usize>> {
    Ok(net.input_indices().to_vec())
}

fn net_outputs(_: Python<'_>, net: Handle<Net>) -> Outcome<Vec<usize>> {
    Ok(net.output_indices().to_vec())
}

/// A layer's name and type, and the indices of its bottoms and of its tops.
type LayerRow = (String, String, Vec<usize>, Vec<usize>);

fn net_layers(_: Python<'_>, net: Handle<Net>) -> Outcome<Vec<LayerRow>> {
    let row = |own: &NetLayer| (own.name().into(), own.type_name().into(), own.bottoms.clone(), own.tops.clone());
    Ok(net.layers().iter().map(row).collect())
}

fn net_layer_params(_: Python<'_>, net: Handle<Net>, index: usize) -> Outcome<Vec<Handle<Blob>>> {
    Ok(handles(net.layer_at(index)?.params()))
}

/// Only for a net that no other thread has yet.
fn net_python_link(py: Python<'_>, net: Handle<Net>, index: usize) -> Outcome<Option<Py<PyAny>>> {
    Ok(net.layer_at(index)?.with_host_layer(|layer: &mut PythonLayer| Ok(layer.link.clone_ref(py))).ok())
}

fn net_forward(py: Python<'_>, net: Handle<Net>, start: usize, end: usize) -> Outcome<f32> {
    net.run(py, |net| net.forward_range(start..end))
}

fn net_backward(py: Python<'_>, net: Handle<Net>, start: usize, end: usize) -> Outcome<()> {
    net.run(py, |net| net.backward_range(start..end))
}

fn net_reshape(py: Python<'_>, net: Handle<Net>) -> Outcome<()> {
    net.run(py, Net::reshape)
}

fn net_clear_param_diffs(py: Python<'_>, net: Handle<Net>) -> Outcome<()> {
    net.run(py, Net::clear_param_diffs)
}

fn net_load_weights(py: Python<'_>, net: Handle<Net>, path: PathBuf) -> Outcome<()> {
    net.run(py, |net| net.load_weights(&path).map(drop))
}

fn net_share_weights(py: Python<'_>, net: Handle<Net>, owner: Handle<Net>) -> Outcome<()> {
    net.run(py, |net| net.share_weights_with(&owner))
}

fn net_save(py: Python<'_>, net: Handle<Net>, path: PathBuf) -> Outcome<()> {
    net.run(py, |net| net.save(&path))
}

fn net_save_hdf5(py: Python<'_>, net: Handle<Net>, path: PathBuf) -> Outcome<()> {
    net.run(py, |net| net.save_hdf5(&path, false))
}

/// The elements of a NumPy array.
struct FloatArray {
    _array: Py<PyAny>,
    address: usize,
    count: usize,
}

impl FloatArray {
    /// The array itself if it is contiguous and of float32, and else such a copy.
    fn lend(values: &Bound<'_, PyAny>) -> PyResult<(LentArray, Vec<usize>)> {
        let array = values.py().import("numpy")?.call_method1("require", (values, "=f4", ["C", "A", "E"]))?;
        let address = array.getattr("ctypes")?.getattr("data")?.extract()?;
        let shape: Vec<usize> = array.getattr("shape")?.extract()?;
        Ok((Box::new(Self { _array: array.unbind(), address, count: shape.iter().product() }), shape))
    }
}

impl AsRef<[f32]> for FloatArray {
    fn as_ref(&self) -> &[f32] {
        // SAFETY: the array has so many aligned floats, and NumPy does not move those of one that is referred to.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.count) }
    }
}

fn net_lend_arrays(py: Python<'_>, net: Handle<Net>, data: Bound<'_, PyAny>, labels: Bound<'_, PyAny>) -> Outcome<()> {
    let ((data, shape), (labels, label_shape)) = (FloatArray::lend(&data)?, FloatArray::lend(&labels)?);
    let reset = |layer: &mut MemoryData| {
        let (count, [channels, height, width]) = (label_shape.iter().product(), layer.sample_shape());
        ferrocaffe_engine::ensure!(
            shape == [count, channels, height, width],
            Shape,
            "the data have shape {shape:?}, but for {count} labels it needs [{count}, {channels}, {height}, {width}]"
        );
        layer.reset_lent(data, labels, count)
    };
    net.run(py, |net| {
        let layer = net.layers().iter().find(|layer| layer.type_name() == "MemoryData");
        layer.ok_or_else(|| error!(State, "the net has no MemoryData layer"))?.with_host_layer(reset)
    })
}

/// The hook gets the number of a `HookPoint`, and a layer's index.
fn net_set_hook(_: Python<'_>, net: Handle<Net>, hook: Bound<'_, PyAny>) -> Outcome<()> {
    let hook = hook.unbind();
    net.set_layer_hook(Arc::new(move |point, index| call_python(|py| hook.call1(py, (point as u32, index)).map(drop))));
    Ok(())
}

fn net_svg(py: Python<'_>, net: Handle<Net>) -> Outcome<String> {
    Ok(py.detach(|| drawing::render_net(&net)))
}
