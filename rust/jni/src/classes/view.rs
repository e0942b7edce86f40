//! `NativeView`.

use std::sync::Arc;

use ferrocaffe_engine::memory::ViewAddresses;
use ferrocaffe_engine::{Access, HostView, ensure};

use crate::convert::DirectBuffer;

pub fn access(write: bool) -> Access {
    if write { Access::Write } else { Access::Read }
}

natives! {
    "NativeView":

    fn capacity(view: Arc<HostView>) -> usize {
        Ok(view.len())
    }

    fn dataAddress(view: Arc<HostView>) -> i64 {
        Ok(view.data_ptr() as i64)
    }

    fn refresh(view: Arc<HostView>, write: bool) {
        view.refresh(access(write))
    }

    fn markEscaped(view: Arc<HostView>) {
        view.mark_escaped()
    }

    fn retain(view: Arc<HostView>) -> Arc<HostView> {
        Ok(view)
    }

    fn retainAddresses(view: Arc<HostView>) -> Arc<ViewAddresses> {
        Ok(Arc::new(view.addresses()))
    }

    fn dataBuffer(view: Arc<HostView>, start: usize, count: usize) -> DirectBuffer {
        ensure!(start + count <= view.len(), InvalidArgument, "the range ends beyond the blob's {} values", view.len());
        // SAFETY: the range is inside the view, and HostBuffer uses the buffer only while its memory is retained.
        Ok(unsafe { DirectBuffer::over(view.data_ptr().add(start), count) })
    }

    fn stateBuffer(view: Arc<HostView>) -> DirectBuffer {
        // SAFETY: as above; Java only reads the word.
        Ok(unsafe { DirectBuffer::over(view.state_ptr().cast_mut(), 1) })
    }
}
