//! `ferrocaffe._native`: functions on opaque handles, over which `python/caffe` builds pycaffe's classes.
//!
//! `python/ferrocaffe/_native.pyi` lists them. Whatever may wait for a net, a solver or a file releases the GIL
//! first, because the thread that holds the net may be in a Python layer.

#[macro_use]
mod boundary;
mod blob;
mod handle;
mod layer;
mod net;
#[path = "../../cli/src/platform.rs"]
mod platform;
mod process;
mod solver;

use std::ptr::{null, null_mut};

use pyo3::ffi;
use pyo3::prelude::*;

use crate::boundary::Outcome;

fn fill(module: &Bound<'_, PyModule>) -> Outcome<()> {
    process::start(module.py())?;
    process::export(module)?;
    blob::export(module)?;
    net::export(module)?;
    solver::export(module)
}

/// # Safety
/// Only the interpreter calls it, with the GIL held.
#[unsafe(no_mangle)]
unsafe extern "C" fn PyInit__native() -> *mut ffi::PyObject {
    let definition = Box::leak(Box::new(ffi::PyModuleDef {
        m_base: ffi::PyModuleDef_HEAD_INIT,
        m_name: c"ferrocaffe._native".as_ptr(),
        m_doc: null(),
        m_size: -1,
        m_methods: null_mut(),
        m_slots: null_mut(),
        m_traverse: None,
        m_clear: None,
        m_free: None,
    }));
    Python::attach(|py| {
        let created = boundary::enter(py, || {
            // SAFETY: the definition lives for ever, and the call gives a new reference or sets an exception.
            let module = unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyModule_Create(definition)) }?;
            let module = module.cast_into::<PyModule>().map_err(PyErr::from)?;
            fill(&module).map(|()| module.into_ptr())
        });
        created.unwrap_or_else(|raised| {
            raised.restore(py);
            null_mut()
        })
    })
}
