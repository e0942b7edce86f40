//! `NativeBlob`.

use std::sync::Arc;

use ferrocaffe_engine::{Blob, HostView};

use super::view::access;

natives! {
    "NativeBlob":

    fn shape(blob: Arc<Blob>) -> Vec<usize> {
        Ok(blob.shape())
    }

    fn count(blob: Arc<Blob>) -> usize {
        Ok(blob.count())
    }

    fn reshape(blob: Arc<Blob>, shape: Vec<usize>) {
        blob.reshape(&shape)
    }

    fn copyFrom(blob: Arc<Blob>, source: Arc<Blob>, diff: bool, reshape: bool) {
        blob.copy_from(&source, diff, reshape)
    }

    fn hostView(blob: Arc<Blob>, diff: bool, write: bool, known_address: i64, known_capacity: i32)
        -> Option<Arc<HostView>>
    {
        let view = if diff { blob.diff() } else { blob.data() }.host_view(access(write))?;
        let is_known = view.data_ptr() as i64 == known_address && view.len() as i64 <= i64::from(known_capacity);
        Ok((!is_known).then(|| Arc::new(view)))
    }
}
