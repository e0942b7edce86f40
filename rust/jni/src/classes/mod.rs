//! The native methods, one module for each Java class.

mod blob;
mod blob_ops;
mod cluster_ops;
mod data_ops;
mod definition_ops;
mod device_ops;
mod doctor;
mod engine;
mod java_layer;
mod layer_ops;
mod model;
mod net;
mod net_ops;
mod observer;
mod photo_ops;
mod services;
mod solver;
mod solver_ops;
mod view;

use ferrocaffe_engine::{Device, Result, error};

/// `Engine.CPU`. A GPU's code is its index.
const CPU: i32 = -1;
/// `Engine.FOLLOW_THREAD`. Each code below it is the CPU with one more thread of its own.
const FOLLOW_THREAD: i32 = -2;

fn device_code(device: Device) -> i32 {
    match device {
        Device::Cpu => CPU,
        Device::Gpu(ordinal) => ordinal as i32,
    }
}

fn device_from(code: i32) -> Result<Device> {
    match code {
        CPU => Ok(Device::Cpu),
        _ => code.try_into().map(Device::Gpu).map_err(|_| error!(InvalidArgument, "there is no device {code}")),
    }
}
