//! The engine's objects as Python holds them: in capsules, which know what a `fork` has left of them.

use std::any::Any;
use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ferrocaffe_engine::{Result, error, fork};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::boundary::Outcome;

const CAPSULE_NAME: &CStr = c"ferrocaffe._native.Handle";

/// What every capsule of that name holds.
type Contents = Arc<dyn Any + Send + Sync>;

pub struct Handle<T>(Arc<Held<T>>);

struct Held<T> {
    value: ManuallyDrop<T>,
    /// The [`fork::generation`] that made it.
    generation: usize,
    /// The number of running calls, and above [`CALL_BITS`] the generation in which they run.
    calls: Arc<AtomicU64>,
}

const CALL_BITS: u32 = 32;

impl<T> Drop for Held<T> {
    /// An inherited object is left alone: its end would wait for the parent's threads, and write the parent's files.
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

struct RunningCall<'a>(&'a AtomicU64);

impl Drop for RunningCall<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl<T: Sync> Handle<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Held { value: ManuallyDrop::new(value), generation: fork::generation(), calls: Arc::default() }))
    }

    /// A handle to an object that is in use whenever this one is.
    pub fn dependent<P>(&self, value: P) -> Handle<P> {
        let Held { generation, calls, .. } = &*self.0;
        Handle(Arc::new(Held { value: ManuallyDrop::new(value), generation: *generation, calls: calls.clone() }))
    }

    /// Works on the object without the GIL.
    pub fn run<R: Send>(&self, py: Python<'_>, work: impl FnOnce(&T) -> Result<R> + Send) -> Outcome<R> {
        let now = (fork::generation() as u64) << CALL_BITS;
        let counted = self.0.calls.fetch_update(Relaxed, Relaxed, |calls| {
            let running = calls % (1 << CALL_BITS);
            (running == 0 || calls - running == now).then_some(now + running + 1)
        });
        // Its lock would never be released.
        counted
            .map_err(|_| error!(State, "the net or solver was in use when this process was forked; build it again"))?;
        let (_call, value): (_, &T) = (RunningCall(&self.0.calls), self);
        Ok(py.detach(|| work(value))?)
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<'py, T: Send + Sync + 'static> IntoPyObject<'py> for Handle<T> {
    type Target = PyCapsule;
    type Output = Bound<'py, PyCapsule>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        PyCapsule::new_with_value::<Contents>(py, self.0, CAPSULE_NAME)
    }
}

impl<T: Send + Sync + 'static> FromPyObject<'_, '_> for Handle<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let pointer = object.cast::<PyCapsule>()?.pointer_checked(Some(CAPSULE_NAME))?;
        // SAFETY: only `into_pyobject` makes capsules of this name, and the borrow keeps this one alive.
        let contents = unsafe { pointer.cast::<Contents>().as_ref() }.clone();
        contents.downcast().map(Self).map_err(|_| PyTypeError::new_err("this handle is to another kind of object"))
    }
}
