//! `NativeView`.

use std::sync::Arc;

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

    fn dataBuffer(view: Arc<HostView>, start: usize, count: usize) -> DirectBuffer {
        ensure!(start + count <= view.len(), InvalidArgument, "the range ends beyond the blob's {} values", view.len());
        // SAFETY: the range is inside the view, and NativeView.pin ties a reference to the view to the buffer.
        Ok(unsafe { DirectBuffer::over(view.data_ptr().add(start), count) })
    }

    fn stateBuffer(view: Arc<HostView>) -> DirectBuffer {
        // SAFETY: NativeView.pin ties a reference to the view to the buffer, which Java only reads.
        Ok(unsafe { DirectBuffer::over(view.state_ptr().cast_mut(), 1) })
    }
}
