//! The one door between Python and the engine: errors and panics leave through it as exceptions, and exceptions pass
//! through the engine unchanged.

use std::cell::Cell;
use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrocaffe_engine::{Error, ErrorKind, error};
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyTuple, PyType};

/// Adds functions to a module. Each takes the GIL's token and then its positional arguments, and gives an [`Outcome`].
macro_rules! export {
    ($module:ident: $($function:ident($($argument:ident),*)),* $(,)?) => {$(
        $crate::boundary::add_function($module, concat!(stringify!($function), "\0"), |arguments| {
            let (py, mut _positions) = (arguments.py(), 0..);
            $(let $argument = arguments.get_item(_positions.next().unwrap_or_default())?;)*
            let result = $function(py $(, $argument.extract().map_err(Into::<PyErr>::into)?)*)?;
            Ok(pyo3::IntoPyObjectExt::into_py_any(result, py)?)
        })?;
    )*};
}

pub enum Failure {
    Engine(Error),
    Python(PyErr),
}

pub type Outcome<T> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl From<ferrocaffe_proto::Error> for Failure {
    fn from(error: ferrocaffe_proto::Error) -> Self {
        Self::Engine(error.into())
    }
}

impl From<PyErr> for Failure {
    fn from(raised: PyErr) -> Self {
        Self::Python(raised)
    }
}

pub fn add_function(
    module: &Bound<'_, PyModule>,
    terminated_name: &'static str,
    function: fn(&Bound<'_, PyTuple>) -> Outcome<Py<PyAny>>,
) -> PyResult<()> {
    let name = CStr::from_bytes_with_nul(terminated_name.as_bytes()).ok();
    let guarded = move |arguments: &Bound<'_, PyTuple>, _: Option<&Bound<'_, PyDict>>| {
        enter(arguments.py(), || function(arguments))
    };
    module.add(terminated_name.trim_end_matches('\0'), PyCFunction::new_closure(module.py(), name, None, guarded)?)
}

pub fn enter<T>(py: Python<'_>, call: impl FnOnce() -> Outcome<T>) -> PyResult<T> {
    let error = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(result)) => return Ok(result),
        Ok(Err(Failure::Python(raised))) => return Err(raised),
        Ok(Err(Failure::Engine(error))) => error,
        Err(payload) => {
            let owned = payload.downcast_ref::<String>().map(String::as_str);
            let message = owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            error!(Internal, "a fault in Ferrocaffe: {message}")
        }
    };
    let message = error.to_string();
    if let Some(own) = SET_ASIDE.take().filter(|own| message.ends_with(&own.message)) {
        return Err(own.exception);
    }
    let class = py.import("ferrocaffe.errors")?.getattr(class_name(error.kind()))?.cast_into::<PyType>()?;
    Err(PyErr::from_type(class, message))
}

fn class_name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::InvalidArgument => "ArgumentError",
        ErrorKind::Definition => "DefinitionError",
        ErrorKind::Shape => "ShapeError",
        ErrorKind::File => "FileError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::State | ErrorKind::Overloaded => "StateError",
        ErrorKind::Internal => "InternalError",
    }
}

/// An exception that waits while the engine returns an error in its place.
struct SetAside {
    /// The end of that error's message.
    message: String,
    exception: PyErr,
}

thread_local! {
    static SET_ASIDE: Cell<Option<SetAside>> = const { Cell::new(None) };
}

/// Calls Python from the engine.
pub fn call_python<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, Error> {
    let set_aside = |exception: PyErr| {
        let message = exception.to_string();
        let error = Error::new(ErrorKind::State, &message);
        SET_ASIDE.set(Some(SetAside { message, exception }));
        error
    };
    Python::try_attach(|py| call(py).map_err(set_aside))
        .unwrap_or_else(|| Err(error!(State, "Python is shutting down")))
}

/// The exception of this thread's latest call into Python, if no error has carried it out.
pub fn take_exception() -> Option<PyErr> {
    SET_ASIDE.take().map(|own| own.exception)
}
