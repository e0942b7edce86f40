//! Large inputs go from the caller's memory straight to a GPU, with no copy of them on the host. On the CPU, all the
//! threads of a pass copy them.

use std::sync::Arc;

use ferrocaffe_engine::memory::Paging;
use ferrocaffe_engine::{Backend, Blob, Result, ensure};

/// Fewer values are copied by one thread in less time than others take to wake.
const LEAST_VALUES: usize = 1 << 18;

/// The way to a blob's memory where its net runs.
pub struct Upload {
    pub(crate) blob: Blob,
    backend: Arc<dyn Backend>,
}

impl Upload {
    /// `None` where the caller had better write the values to the blob on the host.
    pub(crate) fn to(blob: &Blob, backend: impl FnOnce() -> Result<Arc<dyn Backend>>) -> Result<Option<Self>> {
        if blob.count() < LEAST_VALUES {
            return Ok(None);
        }
        let backend = backend()?;
        let pays = backend.memory().is_some() || backend.threads().is_some_and(|threads| threads > 1);
        Ok(pays.then(|| Self { blob: blob.clone(), backend }))
    }

    /// How many values it takes.
    pub fn count(&self) -> usize {
        self.blob.count()
    }

    /// Gives the blob the parts' values, end to end. It neither logs nor runs a layer, so a front end may hold its
    /// runtime still meanwhile.
    pub fn write(&self, parts: &[&[f32]]) -> Result<()> {
        match self.backend.memory() {
            Some(device) => self.blob.data().upload(&device, parts, Paging::Pageable),
            None => write_on_host(&self.blob, parts, |to, from| self.backend.copy_on_host(to, from)),
        }
    }
}

pub(crate) fn write_on_host(blob: &Blob, parts: &[&[f32]], copy: impl Fn(&mut [f32], &[f32])) -> Result<()> {
    let (given, count) = (parts.iter().map(|part| part.len()).sum::<usize>(), blob.count());
    ensure!(given == count, Shape, "{given} values were given for a blob of {count} elements");
    blob.data().overwrite(|mut rest| {
        parts.iter().for_each(|part| copy(rest.split_off_mut(..part.len()).unwrap_or_default(), part));
    })
}
