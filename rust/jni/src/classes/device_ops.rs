//! `DeviceOps`: questions about GPUs, and blobs' addresses on them.

use std::sync::Arc;

use ferrocaffe_engine::memory::DeviceView;
use ferrocaffe_engine::{Blob, Device, context, error};

use super::view::access;
use crate::convert::Stateless;

natives! {
    "DeviceOps":

    fn gpuCount(_this: Stateless) -> usize {
        Ok(context::gpu_count().unwrap_or(0))
    }

    fn properties(_this: Stateless) -> Vec<String> {
        let ordinal = context::gpu_ordinal();
        let facts = context::backend(Device::Gpu(ordinal))?.properties()?.listing;
        let line = |(label, value)| format!("{:31}{value}", format!("{label}:"));
        Ok([("Device id", ordinal.to_string())].into_iter().chain(facts).map(line).collect())
    }

    fn finish(_this: Stateless) {
        match context::device() {
            Device::Cpu => Ok(()),
            gpu => context::backend_or_fallback(gpu)?.memory().map_or(Ok(()), |memory| memory.finish()),
        }
    }

    fn newView(_this: Stateless, blob: Arc<Blob>, diff: bool, write: bool) -> Arc<DeviceView> {
        let gpu = Device::Gpu(context::gpu_ordinal());
        let memory = context::backend(gpu)?.memory().ok_or_else(|| error!(Device, "{gpu} has no memory of its own"))?;
        DeviceView::new(&blob.part(diff), &memory, access(write)).map(Arc::new)
    }

    fn address(_this: Stateless, view: Arc<DeviceView>) -> i64 {
        Ok(view.address()? as i64)
    }
}
