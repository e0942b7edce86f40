//! The layer type `Python`. `caffe/_layer.py` has the other end.

use ferrocaffe_engine::layers::{HostIo, HostLayer, Logic, Setup, registry};
use ferrocaffe_engine::{Blob, Result};
use pyo3::prelude::*;

use crate::blob::handles;
use crate::boundary::call_python;
use crate::handle::Handle;

pub const TYPE_NAME: &str = "Python";

pub struct PythonLayer {
    /// A `caffe._layer.Link`, which has the layer's object and its blobs.
    pub link: Py<PyAny>,
    /// The link has just shaped the tops. Layers load data in `reshape`, so it is called no more often than in Caffe.
    is_fresh: bool,
}

pub fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    if let (Some(built_in), Some(python)) =
        (registry::in_place_of_python(setup.definition), &setup.definition.python_param)
        && !call_python(|py| py.import("caffe._layer")?.call_method1("has_module", (python.module(),))?.is_truthy())?
    {
        return built_in(setup);
    }
    let definition = ferrocaffe_proto::encode(setup.definition)?;
    let arguments = (definition, handles(&setup.bottom_blobs), handles(&setup.top_blobs));
    let (link, params) = call_python(|py| {
        let link = py.import("caffe._layer")?.call_method1("Link", arguments)?;
        let params: Vec<Handle<Blob>> = link.call_method0("params")?.extract()?;
        Ok((link.unbind(), params))
    })?;
    params.iter().for_each(|param| setup.add_own_param(Blob::clone(param)));
    Logic::host(PythonLayer { link, is_fresh: true })
}

impl HostLayer for PythonLayer {
    fn reshape(&mut self, _: &HostIo) -> Result<()> {
        if std::mem::take(&mut self.is_fresh) {
            return Ok(());
        }
        call_python(|py| self.link.call_method0(py, "reshape").map(drop))
    }

    fn forward(&mut self, _: &HostIo) -> Result<()> {
        call_python(|py| self.link.call_method0(py, "forward").map(drop))
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        call_python(|py| self.link.call_method1(py, "backward", (&io.bottom_needs_diff,)).map(drop))
    }
}
